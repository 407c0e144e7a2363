"""The engine: a clock over replicas, each a scheduler with its decode batch, its tiers and its step costs."""
