"""How many agents fit, or how many GPUs they need: `kvsim fit`."""
