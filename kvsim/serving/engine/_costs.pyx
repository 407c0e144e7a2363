"""A step's time. `_costs.pxd` has the sums, and `step_time.py` what each figure means."""

cimport cython


@cython.final
cdef class StepCosts:
    def __init__(self, step_time):
        self.decode_step, self.prefill_step = step_time.decode_step_ps, step_time.prefill_step_ps
        self.request, self.kv_read = step_time.request_ps, step_time.kv_read_ps
        self.attention_pair, self.prefix_read = step_time.attention_pair_ps, step_time.prefix_read_ps
        self.span, self.span_read, self.span_pair = step_time.span, step_time.span_read_ps, step_time.span_pair_ps
        self.expert_step, self.graph_tokens = step_time.expert_step_ps, step_time.graph_tokens
        self.transfer_token = step_time.transfer_token_ps or 0
