"""Fitting the step time to measured runs."""
