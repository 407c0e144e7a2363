"""What kvsim knows of real engines and routers: their defaults, what they refuse, and their flags.

There is one module for each program. All of them read a `Service` (service.py), and know nothing of the simulator.
`lines.py` puts their commands together, and finds a lever's flags as the difference between two services' commands.
"""
