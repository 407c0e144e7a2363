"""What a provider charges for a log, and the price lists that `diagnose` and `plan` also read."""
