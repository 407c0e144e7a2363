"""`kvsim calibrate`: fits the constants of the step-time formula to what was measured on one deployment.

`calibrate.py` leads through the steps. A benchmark (`benchmarks/`) or a log of requests (`traffic/`) becomes some
`Observation`s, each a measured time with the mix of engine steps that took it (`step_mix.py`). `fitting.py` finds the
constants that explain them, and full simulations then check those against measurements that the fit did not see.
"""
