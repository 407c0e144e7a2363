"""The load on a simulated engine: which requests are sent, and when."""
