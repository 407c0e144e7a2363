"""The cheapest deployment that keeps a target. docs/plan.md has the method."""
