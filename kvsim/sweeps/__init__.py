"""Grids of replays or simulations that resume where they stopped, on this machine or on a Dask cluster."""
