"""An admission rule as a server runs it: told of aborts, and replaced by the order of arrival if it ever fails."""

from collections.abc import Callable, Collection
from typing import TypeVar

from kvsim.policy._rule_caller import AdmissionCaller
from kvsim.policy._waiting_queue import WaitingQueue
from kvsim.policy.loader import PolicyFactory, describe
from kvsim.vllm._mirror import Mirror
from kvsim.vllm.counters import Counters, Metric, logger
from kvsim.vllm.rule_views import ServerReplica, ServerRequest
from kvsim.vllm.tracked import TrackedRequest

Result = TypeVar("Result")

# If a rule leaves this many aborted requests in its queue, it is started afresh without them.
MAX_ABANDONED = 1024
# The queue is asked nothing about prompts here, since the mirror may forget an aborted request's.
_NO_CHAIN = {"lane": -1, "length": 0}


class ServedAdmission:
    """Tells a rule of each request's arrival, start and end, and asks it which waiting request is next.

    A rule that keeps its own books, but has no `on_abort`, expects every request to start and finish. So an aborted
    request stays in its queue as *abandoned*. When the rule chooses it, it starts and finishes at once.
    """

    def __init__(
        self,
        factory: PolicyFactory,
        *,
        gpu: Mirror,
        block_size: int,
        unfinished: Collection[TrackedRequest],
        counters: Counters,
    ) -> None:
        self.has_failed = False
        self._factory = factory
        self._gpu = gpu
        self._counters = counters
        keeps_books = bool({"on_arrival", "on_start", "on_finish"} & set(factory.overridden))
        self._can_drop_requests = "on_abort" in factory.overridden or not keeps_books
        # The requests that the rule knows of, by index. The waiting ones include the abandoned.
        self._waiting: dict[int, ServerRequest] = {}
        self._started: dict[int, ServerRequest] = {}
        self._num_abandoned = 0
        # Whether the rule has refused an idle engine, and nothing has happened since.
        self.is_resting = False
        self.replica = ServerReplica(
            gpu=gpu, block_size=block_size, unfinished=unfinished, waiting=self._waiting.values()
        )
        self._caller = AdmissionCaller(factory.make(), factory.overridden)
        self._queue = WaitingQueue()

    @property
    def ask_again_us(self) -> int:
        """The time that the rule's latest refusal named."""
        return self._caller.ask_again

    def holds(self, tracked: TrackedRequest) -> bool:
        """Return whether a request may not start until the rule chooses it."""
        return tracked.index in self._waiting

    def arrive(self, tracked: TrackedRequest) -> None:
        """Put a new request in the rule's queue."""
        self._guarded(self._enqueue, ServerRequest(tracked))

    def choose(self) -> TrackedRequest | None:
        """Return the request that should start next, if any. Check `has_failed` afterwards."""
        return self._guarded(self._choose)

    def start(self, tracked: TrackedRequest) -> None:
        """Note that the engine has taken the request that the rule chose."""
        self._guarded(self._start, tracked.index)

    def finish(self, tracked: TrackedRequest) -> None:
        """Note that a request has finished or been aborted, whether or not it had started."""
        self._guarded(self._finish if tracked.index in self._started else self._abort, tracked.index)

    def _guarded(self, step: Callable[..., Result], *arguments: object) -> Result | None:
        """Return the result of a step that calls the rule. If that fails, let every request go, and return None."""
        if self.has_failed:
            return None
        try:
            return step(*arguments)
        except (Exception, SystemExit) as error:
            logger.error(
                "kvsim: admission rule %s failed%s, so requests start in order of arrival from now on: %s",
                self._factory.name,
                f" in {self._caller.running}()" if self._caller.running else "",
                describe(error),
            )
            self._counters.totals[Metric.ADMISSION_FAILURES] += 1
            self.has_failed = True
            self._waiting.clear()
            self._started.clear()
            self._queue = WaitingQueue()
            return None

    def _notify(self, hook: str, request: ServerRequest) -> None:
        self.is_resting = False
        self._caller.notify(hook, request.index, request, self.replica)

    def _enqueue(self, request: ServerRequest) -> None:
        self._waiting[request.index] = request
        self._queue.add(request.index, request, _NO_CHAIN)
        self._notify("on_arrival", request)

    def _choose(self) -> TrackedRequest | None:
        # vLLM asks every millisecond while it has nothing to do, which is what wakes a rule at the time that it named.
        if self.is_resting and self._gpu.now < self.ask_again_us:
            return None
        while self._waiting:
            engine_is_idle = not self._started and not self._gpu.num_running
            index = self._caller.choose(self._gpu.now, self._queue, self.replica, engine_is_idle)
            if index < 0:
                self.is_resting = engine_is_idle
                return None
            tracked = self._waiting[index]._tracked
            if tracked.end_us is None:
                return tracked
            self._num_abandoned -= 1
            tracked.end_us = self._gpu.now
            self._start(index)
            self._finish(index)
        return None

    def _start(self, index: int) -> None:
        request = self._waiting.pop(index)
        self._queue.remove(index)
        self._started[index] = request
        request._started = True
        self._notify("on_start", request)

    def _finish(self, index: int) -> None:
        self._notify("on_finish", self._started.pop(index))

    def _abort(self, index: int) -> None:
        if index not in self._waiting:
            # It started under an earlier instance of the rule.
            return
        if self._can_drop_requests:
            self._queue.remove(index)
            self._notify("on_abort", self._waiting.pop(index))
            return
        self._num_abandoned += 1
        if self._num_abandoned >= MAX_ABANDONED:
            self._restart()

    def _restart(self) -> None:
        """Make a new instance of the rule, and tell it of the requests that really wait."""
        requests = [request for request in self._waiting.values() if request._tracked.end_us is None]
        self._caller = AdmissionCaller(self._factory.make(), self._factory.overridden)
        self._queue = WaitingQueue()
        self._waiting.clear()
        self._started.clear()
        self._num_abandoned = 0
        for request in requests:
            self._enqueue(request)
