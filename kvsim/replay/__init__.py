"""Replays a trace through one cache at its recorded times. This is the driver behind `kvsim run`.

`schedule.py` works out what no policy can change, `replay.py` replays one policy, and `measures.py` scores the hits.
"""
