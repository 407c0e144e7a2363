"""What a model costs on GPUs: presets, the weights and cache on each GPU, and the time of a step."""
