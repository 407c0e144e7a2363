"""Splits JSON, CSV and Parquet into rows, and reads numbers, times and ids from a row's fields."""
