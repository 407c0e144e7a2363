"""Copies a `StepTime` into typed fields. The formulas are in `_costs.pxd`, where other modules can inline them."""

cimport cython


@cython.final
cdef class StepCosts:
    def __init__(self, step_time):
        self.decode_step_ps = step_time.decode_step_ps
        self.prefill_step_ps = step_time.prefill_step_ps
        self.expert_step_ps = step_time.expert_step_ps
        self.request_ps = step_time.request_ps
        self.kv_read_ps = step_time.kv_read_ps
        self.attention_pair_ps = step_time.attention_pair_ps
        self.prefix_read_ps = step_time.prefix_read_ps
        self.transfer_token_ps = step_time.transfer_token_ps or 0
        self.span = step_time.span
        self.span_read_ps = step_time.span_read_ps
        self.span_pair_ps = step_time.span_pair_ps
        self.graph_tokens = step_time.graph_tokens
