"""Works out what a model costs on GPUs: the memory for its weights and KV cache, and the time of an engine step.

Start with `deployment.deploy`. It puts a model on GPUs and returns a `Deployment`, which gives the simulator the two
things that it needs: the cache's capacity and a `StepTime`.
"""
