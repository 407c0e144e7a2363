"""Simulates a whole LLM service, with the cache inside a model of the engine. This is what `kvsim simulate` runs.

A `Setup` (`config.py`) holds the user's settings. `scenario.py` resolves it into a `Scenario`, in which every default
is filled in. `run.py` hands that to the engine, and `measures.py` turns each request's times into a row of results.
"""
