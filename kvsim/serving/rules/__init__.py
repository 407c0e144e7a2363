"""Connects routers and admission rules to the simulated engine.

What a rule must do and what it may see are defined in `kvsim.policy`, in `rule_contracts.py` and `rule_views.py`.
This folder implements those views over the simulator's state, and passes the engine's events on to the rules.
"""
