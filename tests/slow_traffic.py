"""When requests arrive, for the step-by-step engines: at recorded times, in a closed loop, or from agents' seats.

It shares no code with the engine. Times are microseconds.
"""

import math

import numpy as np
from slow_engine import Job, close_the_loop


class Arrivals:
    """Sends each job at its recorded time or, if it has predecessors, `wait` after the last of them is done."""

    def __init__(self, jobs):
        self.arrived = []
        self.coming = [job for job in jobs if not job.predecessors]
        self.held_back = [job for job in jobs if job.predecessors]

    def next_time(self):
        return min((job.arrival for job in self.coming), default=math.inf)

    def pop(self):
        """Return the job that arrives next, numbered in the order of arrival."""
        job = min(self.coming, key=lambda job: (job.arrival, job.seat, job.index))
        self.coming.remove(job)
        job.number = len(self.arrived)
        self.arrived.append(job)
        return job

    def notice_done(self, now):
        """Give an arrival time to each job whose predecessors have all finished or been rejected by now."""
        for job in [job for job in self.held_back if all(earlier.done for earlier in job.predecessors)]:
            self.held_back.remove(job)
            job.arrival = now + job.wait
            self.coming.append(job)


class Seats(Arrivals):
    """`--agents`: each seat plays one session after another, drawn from a random stream of its own.

    `is_served(job)` says whether the engine would accept a job. A session with no such job is never drawn.
    """

    def __init__(self, recorded_jobs, agents, max_gap, seed, is_served):
        super().__init__([])
        close_the_loop(recorded_jobs, max_gap)
        self.recorded_jobs = recorded_jobs
        self.max_gap = max_gap
        self.playable_sessions = sorted({job.session for job in recorded_jobs if is_served(job)})
        self.first_sender = {block: job.session for job in reversed(recorded_jobs) for block in job.chain}
        self.latest_copy = {}
        self.copy_in_play = {}
        self.num_plays = 0
        seeds = np.random.SeedSequence(seed).generate_state(agents, np.uint64).tolist()
        self.streams = [splitmix64(seat_seed) for seat_seed in seeds]
        self.jobs_in_seat = [self.begin_play(seat, 0, starts_midway=True) for seat in range(agents)]

    def begin_play(self, seat, now, starts_midway):
        """Draw a session for a seat, and return new jobs for its requests. Their `session` is the play's number."""
        stream = self.streams[seat]
        session = self.playable_sessions[int(next(stream) * len(self.playable_sessions))]
        requests = [job for job in self.recorded_jobs if job.session == session]
        if starts_midway:
            requests = requests[int(next(stream) * len(requests)) :]
        self.num_plays += 1
        copies = {}
        for request in requests:
            job = Job(
                index=request.index,
                arrival=now + min(request.arrival - requests[0].arrival, self.max_gap),
                chain=request.chain,
                prompt=request.prompt,
                output=request.output,
                session=self.num_plays,
                agent=(self.num_plays, request.agent),
                seat=seat,
                predecessors=[copies[earlier] for earlier in request.predecessors if earlier in copies],
                previous=copies.get(request.previous),
                wait=request.wait,
            )
            copies[request] = job
            if job.predecessors:
                self.held_back.append(job)
            else:
                self.coming.append(job)
        return list(copies.values())

    def pop(self):
        job = super().pop()
        job.chain = self.copy_of(job.chain, job.session, self.recorded_jobs[job.index].session)
        return job

    def copy_of(self, chain, play, session):
        """Return a play's copy of a chain.

        A play sends anew the blocks that its session was the first to send. For any other block it takes the latest
        copy, or the trace's own if none has been made.
        """
        if not chain:
            return ()
        block = chain[-1]
        if (play, block) not in self.copy_in_play:
            if self.first_sender[block] == session:
                self.latest_copy[block] = (*self.copy_of(chain[:-1], play, session), f"{block} of play {play}")
            self.copy_in_play[play, block] = self.latest_copy.get(block, chain)
        return self.copy_in_play[play, block]

    def notice_done(self, now):
        super().notice_done(now)
        for seat, jobs in enumerate(self.jobs_in_seat):
            if all(job.done for job in jobs):
                self.jobs_in_seat[seat] = self.begin_play(seat, now, starts_midway=False)


def splitmix64(state):
    """Yield the uniform numbers of the SplitMix64 generator."""
    while True:
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        yield ((bits ^ bits >> 31) >> 11) / 2**53
