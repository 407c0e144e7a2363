"""Is this policy, router or admission rule better than the usual one? Checks first, then intervals and verdicts."""
