"""Rules and measures that the engine keeps by running sums, worked out afresh from the jobs of `slow_engine`."""

import math

from slow_cache import SlowNode

SECOND = 1_000_000


def session_cap(waiting, replica, sessions, silence):
    """A session's requests are live from the admission that began it until it has been silent for `silence`."""

    def leaves(session):
        """When it stops being live, or 0 if it is not."""
        until = 0
        for job in (job for job in replica.sent if job.session == session):
            if job.arrival < until or job.scheduled is not None:
                until = max(until, math.inf if job.finish is None else job.finish + silence * SECOND)
        return until if until > replica.now else 0

    live = {job.session: until for job in replica.sent if (until := leaves(job.session))}
    return next((job for job in waiting if len(live) < sessions or job.session in live), None) or min(live.values())


def holding_router(most):
    """For `slow_engine.simulate`: the earliest held job goes to the first replica with under `most` requests, once it
    has been held for 2 s."""

    def release(held, replicas):
        if held[0].arrival + 2 * SECOND > replicas[0].now:
            return held[0].arrival + 2 * SECOND
        return next(((held[0], each) for each in replicas if len(each.waiting) + len(each.running) < most), math.inf)

    return release


def show_queue(cache, replica):
    """Lets a `SlowCache`'s policy ask what that replica's waiting requests need."""
    cache.waiting_paths = lambda: [
        cache.path(job.chain, job.ticket if cache is replica.cache else -1) for job in replica.waiting
    ]
    replica.shown_the_queue.append(cache)


def _needed(run):
    return [sum(block in path for block in run.blocks[: run.size]) for path in run.cache.waiting_paths()]


SlowNode.needed_blocks = property(lambda run: max(_needed(run), default=0))
SlowNode.needed_after = property(lambda run: next((at for at, blocks in enumerate(_needed(run)) if blocks), math.inf))
