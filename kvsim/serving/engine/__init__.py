"""A simulated serving engine. docs/engine.md has its rules.

From the outside in:

- `serve.py` simulates one `Engine` (`spec.py`) under one load. `assembly.py` builds the objects below.
- `_cluster.pyx` is the event loop. It hands arrivals to `_workers.pyx`, which routes them.
- `_replica.pyx` times the steps of one replica, by the cost model in `_costs.pxd`.
- `_vllm.pyx` and `_sglang.pyx` decide what is in a step. `_scheduler.pyx` has what they share.
- `_decoders.pyx` keeps the decode batch as a few sums, so that many steps can pass in one go.
- `_memory.pyx` allocates KV cache blocks, `_tiers.pyx` offloads them, and `_handover.pyx` sends them between workers.

To learn the engine, start with `_vllm.pyx`.
"""
