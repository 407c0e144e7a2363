"""Sets what a real server measured beside what kvsim simulates, and withholds a verdict that the two dispute.

docs/measured.md has the definitions and thresholds.
"""
