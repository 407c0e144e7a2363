"""The simulator's implementation of `EngineRequest`, whose members are documented in `kvsim.policy.rule_views`."""

cimport cython
from libc.math cimport isnan
from libc.stdint cimport int32_t

from kvsim.policy._gateway import ContractError, no_such_column


cdef int raise_detached_view() except -1:
    """Raise the error for a view that the engine did not make, or whose simulation is over."""
    raise TypeError("views come from the engine, and last as long as their simulation")


cdef inline object none_if_nan(double value):
    return None if isnan(value) else value


@cython.final
cdef class RequestViews:
    """Makes the views of one simulation's requests, so that every rule sees the same object for a request."""

    def __init__(self, Traffic traffic, dict columns):
        self.traffic = traffic
        self.columns = columns
        self.view_by_id = {}

    def close(self):
        """Detach the views from the simulation, so that a rule that keeps one does not keep the simulation alive."""
        self.traffic = None
        self.view_by_id.clear()

    cdef SimulatedRequest view(self, int32_t request_id):
        """Return the request's view, making it on first use."""
        cdef SimulatedRequest request = self.view_by_id.get(request_id)
        if request is None:
            request = SimulatedRequest.__new__(SimulatedRequest)
            request.views = self
            request.index = request_id
            self.view_by_id[request_id] = request
        return request


@cython.final
cdef class SimulatedRequest:
    """A read-only view of a request that has arrived. It hides the request's outcome until it has finished."""

    def __init__(self):
        raise_detached_view()

    def __repr__(self):
        return f"<EngineRequest {self.index}>"

    cdef Job* job(self) except NULL:
        """Return the engine's record of the request. Raise if the simulation is over."""
        if self.views is None or self.views.traffic is None:
            raise_detached_view()
        return &self.views.traffic.jobs[self.index]

    cdef Job* finished_job(self, str attribute) except NULL:
        """Return the engine's record of the request. Raise, naming `attribute`, if the request has not finished."""
        cdef Job* job = self.job()
        if job.finish < 0:
            raise ContractError(f"request {self.index} has not finished: its {attribute} is hidden until then")
        return job

    @property
    def arrival(self):
        return self.job().arrival / 1e6

    @property
    def session(self):
        return self.job().session

    @property
    def agent(self):
        return self.job().shown_agent

    @property
    def turn(self):
        return self.job().turn

    @property
    def kind(self):
        cdef int32_t row = self.job().row
        return self.views.traffic.facts.kind[row]

    @property
    def input_tokens(self):
        return self.job().prompt

    @property
    def blocks(self):
        return self.job().chain.length

    @property
    def hint(self):
        cdef int32_t row = self.job().row
        return none_if_nan(self.views.traffic.facts.hint[row])

    def column(self, name):
        cdef int32_t row = self.job().row
        if name not in self.views.columns:
            raise ContractError(no_such_column(name, self.views.columns))
        return none_if_nan(self.views.columns[name][row])

    @property
    def started(self):
        return self.job().scheduled >= 0

    @property
    def hit_tokens(self):
        cdef Job* job = self.job()
        return job.hit_tokens if job.scheduled >= 0 else None

    @property
    def finished(self):
        return self.job().finish >= 0

    @property
    def end(self):
        return self.finished_job("end").finish / 1e6

    @property
    def output_tokens(self):
        return self.finished_job("output_tokens").output

    @property
    def stop(self):
        cdef int32_t row = self.finished_job("stop").row
        return self.views.traffic.facts.stop[row]

    @property
    def tool(self):
        cdef int32_t row = self.finished_job("tool").row
        return self.views.traffic.facts.tool[row]
