"""The search for the cheapest deployment that keeps a target, which `plan` and `diagnose` share."""
