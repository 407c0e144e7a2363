"""Comparison, statistics, diagnosis and the study."""
