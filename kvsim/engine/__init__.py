"""The cache, the replay loop and the policy contract."""
