"""Calibrating from a log of ordinary traffic, which has the measured times of each request."""
