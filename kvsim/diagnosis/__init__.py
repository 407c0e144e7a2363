"""`kvsim diagnose` and `kvsim explain`: what limits a cache or a service, and what to change.

docs/diagnose.md has the definitions and thresholds.
"""
