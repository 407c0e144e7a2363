"""The rules of docs/engine.md, a step and a request at a time, sharing no code with the engine.

A cache is `PlainLru`, which stands alone, or a `SlowCache`, on which any policy runs. Times are microseconds.
"""

import math
import tomllib
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from pathlib import Path

from slow_tiers import as_tier


@dataclass(eq=False)
class Job:
    """`chain` has an id for each full block of the prompt, which stands for the whole prefix down to it.

    `answer` continues it with the ids of the answer's blocks, once they have come back in the agent's next prompt.
    """

    index: int
    arrival: int
    chain: tuple
    prompt: int
    output: int
    session: int = 0
    agent: int = 0
    duration: int = 0
    seat: int = 0
    predecessors: list = field(default_factory=list)
    previous: "Job | None" = None
    answer: tuple = ()
    cached_on: object = None
    wait: int = 0
    sampled: int = 0
    computed: int = 0
    blocks: int = 0
    slots: int = 0
    preemptions: int = 0
    ticket: int = -1
    stored: list = field(default_factory=list)
    routed_blocks: int = 0
    uncached: int = 0
    decodes: bool = False
    done: bool = False
    replica: int | None = None
    scheduled: int | None = None
    first_token: int | None = None
    finish: int | None = None
    hits: tuple = ()
    decode_steps: int = 0
    transferred: int = 0


def jobs_of(trace):
    columns = trace.arrival, trace.input_tokens, trace.output_tokens, trace.session, trace.agent, trace.end
    rows = zip(trace.whole_chains.block_ids(), *(column.tolist() for column in columns), strict=True)
    jobs = [
        Job(index, arrival, tuple(ids.tolist()), prompt, max(output, 1), session, agent, end - arrival)
        for index, (ids, arrival, prompt, output, session, agent, end) in enumerate(rows)
    ]
    link_turns(jobs)
    return jobs


def link_turns(jobs):
    """Give each job its agent's previous one."""
    latest = {}
    for job in jobs:
        job.previous = latest.get(job.agent)
        latest[job.agent] = job


def recognize_answer(job, block_size):
    """If an arriving prompt holds the previous job's answer, give that job the ids of those blocks, and return it."""
    earlier = job.previous
    if not earlier or job.prompt < earlier.prompt + earlier.output:
        return None
    if job.chain[: len(earlier.chain)] != earlier.chain:
        return None
    earlier.answer = job.chain[len(earlier.chain) : (earlier.prompt + earlier.output - 1) // block_size]
    return earlier if earlier.answer else None


def known_chain(job, block_size):
    """Return the blocks that a waiting job could share with others."""
    return (job.chain + job.answer)[: (job.prompt + job.sampled) // block_size]


def timing_of(path):
    return tomllib.loads(Path(path).read_text())


class PlainLru:
    def __init__(self, capacity):
        self.capacity, self.pins, self.idle, self.spare_slots, self.requests = capacity, Counter(), OrderedDict(), 0, []
        self.num_shared = []

    def path(self, chain, earlier):
        if earlier < 0 or len(chain) < self.num_shared[earlier]:
            return list(chain)
        return [*chain, *self.requests[earlier][0][len(chain) :]]

    def match(self, now, chain, earlier=-1):
        path = self.path(chain, earlier)
        return next(
            (at for at, block in enumerate(path) if block not in self.pins and block not in self.idle), len(path)
        )

    def pinned_prefix(self, chain):
        return next((at for at, block in enumerate(chain) if block not in self.pins), len(chain))

    def available(self):
        return self.capacity - len(self.pins) - self.spare_slots

    def admit(self, now, chain, earlier, arrival, expected, blocks, slots):
        self.requests.append([self.path(chain, earlier), 0, 0])
        self.num_shared.append(len(chain))
        self.extend(now, len(self.requests) - 1, blocks, slots)
        return len(self.requests) - 1

    def extend(self, now, number, blocks, slots):
        path, held, spare = self.requests[number]
        path += [(number, depth) for depth in range(len(path), blocks)]
        for block in path[held:blocks]:
            self.idle.pop(block, None)
            self.pins[block] += 1
        self.requests[number][1:] = blocks, slots - blocks
        self.spare_slots += slots - blocks - spare
        self.make_room()

    def share_answer(self, now, number, chain):
        path = self.requests[number][0]
        self.rename(dict(zip(path, chain, strict=False)))
        path[: len(chain)] = chain
        self.num_shared[number] = len(chain)

    def rename(self, new_names):
        """Give blocks new names. Two that then have one name become one block, as recent as the more recent."""
        pins = Counter()
        for block, count in self.pins.items():
            pins[new_names.get(block, block)] += count
        idle = OrderedDict()
        for block in self.idle:
            name = new_names.get(block, block)
            if name not in pins:
                idle[name] = None
                idle.move_to_end(name)
        self.pins = pins
        self.idle = idle

    def make_room(self):
        while len(self.idle) > self.available():
            self.idle.popitem(last=False)

    def release(self, now, number, outcome):
        path, held, spare = self.requests[number]
        self.spare_slots -= spare
        for block in reversed(path[:held]):
            self.unpin(block)

    def unpin(self, block):
        self.pins[block] -= 1
        if not self.pins[block]:
            del self.pins[block]
            self.idle[block] = None


class SlowReplica:
    """`choose(waiting, replica)` gives a job, a time to be asked again, or None."""

    keeps_answers = True  # in host memory, under write-back

    def __init__(
        self, make_cache, block_size, timing, capacity, host=0, disk=0, budget=8192, seqs=256, choose=None, back=False
    ):
        """`back` says whether host memory is written back."""
        self.size, self.timing, self.budget, self.seqs, self.choose = block_size, timing, budget, seqs, choose
        self.capacity, self.cache = capacity, make_cache(capacity)
        self.host = None
        if host and back:
            self.host = as_tier(make_cache(host), self.cache, self.keeps_answers)
        elif host:
            self.host = as_tier(make_cache(host))
        self.disk = as_tier(make_cache(disk)) if disk else None
        self.waiting, self.running, self.given, self.sent = deque(), [], [], []
        self.steps, self.now, self.wake = 0, 0, math.inf
        self.shown_the_queue = []  # The caches whose policies may ask about it.

    def ceil(self, tokens):
        return -(-tokens // self.size)

    def told(self, job):
        labels = {"session": job.session, "agent": job.agent, "kind": 0, "hint": math.nan}
        return labels | {"blocks": len(job.chain), "input_tokens": job.prompt}

    def start_step(self):
        budget, preempted, loaded, ask_again = self.budget, False, [0, 0], math.inf
        at = 0
        while at < len(self.running) and budget:
            job = self.running[at]
            tokens = self.chunk(job, min(job.prompt + job.sampled - job.computed, budget))
            while at < len(self.running) and not self.allocate(job, tokens):
                self.preempt(self.running[-1])
                preempted = True
            if at < len(self.running):
                self.given.append((job, tokens))
                budget, at = budget - tokens, at + 1

        while not preempted and self.waiting and budget and len(self.running) < self.seqs:
            if any(job.computed + tokens < job.prompt + job.sampled for job, tokens in self.given):
                break
            job = self.waiting[0]
            if self.choose and not job.preemptions:
                job = self.choose(list(self.waiting), self)
                if not isinstance(job, Job):
                    ask_again = job or math.inf
                    break
            if not self.has_room(job):
                break
            budget -= self.admit(job, budget, loaded)

        if not self.given:
            self.wake = ask_again
            # A step that would only have preempted takes no time.
            return self.start_step() if preempted else None
        timing = self.timing
        ps = timing["step_ps"]
        for job, n in self.given:
            c = job.computed
            attention = (
                timing["kv_read_ps"] * (c + 1) if n == 1 else timing["attention_pair_ps"] * (n * c + n * (n + 1) // 2)
            )
            spanned = sum(min(c + each, span) for each in range(1, n + 1)) if (span := timing.get("span")) else 0
            ps += timing["token_ps"] * n + attention + spanned * timing.get(f"span_{'pair' if n > 1 else 'read'}_ps", 0)
        loading = [
            timing.get(f"{tier}_token_ps", 0) * self.size * blocks
            for tier, blocks in zip(("host", "disk"), loaded, strict=True)
        ]
        self.wake = self.now + sum(each // 10**6 for each in (ps, *loading))

    def could_run(self, job):
        return self.ceil(job.prompt + job.output - 1) <= self.capacity

    def chunk(self, job, tokens):
        return tokens

    def has_room(self, job):
        return self.ceil(job.prompt + job.sampled) - self.pinned_prefix(job) <= self.cache.available()

    def match(self, job):
        return self.cache.match(self.now, known_chain(job, self.size), job.ticket)

    def pinned_prefix(self, job):
        return self.cache.pinned_prefix(known_chain(job, self.size))

    def take(self, job):
        """Admit a job to the cache, with the blocks and slots that it has been given."""
        for cache in self.shown_the_queue if not job.preemptions else ():
            cache.last_wait = (self.now - job.arrival) / 1e6
        chain = known_chain(job, self.size)
        expected = self.ceil(job.prompt + job.sampled)
        job.ticket = self.cache.admit(self.now, chain, job.ticket, self.told(job), expected, job.blocks, job.slots)
        job.cached_on = self
        if job.answer:
            self.share_answer(job)

    def share_answer(self, job):
        self.cache.share_answer(self.now, job.ticket, job.chain + job.answer)
        if job.done:
            self.share_answer_in_tiers(job)

    def share_answer_in_tiers(self, job):
        for stored in job.stored:
            stored.share_answer(self.now, job.answer)

    def allocate(self, job, tokens):
        blocks, slots = max((job.computed + tokens) // self.size, job.blocks), self.ceil(job.computed + tokens)
        if slots > job.slots and slots - job.slots > self.cache.available():
            return False
        if slots > job.slots or blocks > job.blocks:
            job.blocks, job.slots = blocks, slots
            self.cache.extend(self.now, job.ticket, blocks, slots)
        return True

    def computing_is_faster(self, n, c, loaded_tokens):
        timing = self.timing
        ps = timing["token_ps"] * n + timing["attention_pair_ps"] * (n * c + n * (n + 1) // 2)
        ps += timing.get("span_pair_ps", 0) * n * min(c + (n + 1) / 2, timing.get("span", 0))
        return ps < timing.get("disk_token_ps", 0) * loaded_tokens

    def admit(self, job, budget, loaded):
        known, size = job.prompt + job.sampled, self.size
        matched = self.match(job)
        if self.host:
            self.host.before_lookup()
        in_host = max(self.host.match(self.now, job.chain) if self.host else 0, matched)
        on_disk = max(self.disk.match(self.now, job.chain) if self.disk else 0, in_host)
        if self.computing_is_faster(size * (on_disk - in_host), size * in_host, size * (on_disk - in_host)):
            on_disk = in_host
        loaded[0] += in_host - matched
        loaded[1] += on_disk - in_host
        from_gpu, from_host, job.computed = (
            size * min(each, (known - 1) // size) for each in (matched, in_host, on_disk)
        )
        if job.scheduled is None:
            job.scheduled, job.hits = self.now, (job.computed, from_host - from_gpu, job.computed - from_host)
        tokens = min(known - job.computed, budget)
        job.blocks, job.slots = max(on_disk, (job.computed + tokens) // size), self.ceil(job.computed + tokens)
        self.take(job)
        self.waiting.remove(job)
        self.running.append(job)
        self.given.append((job, tokens))
        return tokens

    def end_step(self):
        self.steps += bool(self.given)
        for job, tokens in self.given:
            job.computed += tokens
            if job.computed < job.prompt + job.sampled:
                continue
            job.sampled += 1
            if job.first_token is None:
                job.first_token = self.now
            if not job.decodes:
                job.decodes = True
                job.stored = [self.store(tier, job) for tier in (self.host, self.disk) if tier]
            if job.sampled == job.output:
                job.finish, job.done = self.now, True
                self.release(job)
                self.share_answer_in_tiers(job)
        self.given, self.wake = [], math.inf

    def store(self, tier, job):
        return tier.store(self.now, job.chain, self.told(job), tier.blocks_to_write(job.chain, job.blocks))

    def preempt(self, job):
        job.preemptions += 1
        job.routed_blocks = max(len(job.chain) - job.computed // self.size, 0)
        self.release(job)
        self.waiting.appendleft(job)

    def release(self, job):
        outcome = {"output_tokens": job.sampled, "tool": 0, "stop": 0, "preempted": not job.done}
        self.cache.release(self.now, job.ticket, outcome)
        if job.decodes:
            for stored in job.stored:
                stored.release(self.now, outcome, job.ticket, job.blocks)
        self.running.remove(job)
        job.computed = 0
        job.decodes = False


def close_the_loop(jobs, max_gap=math.inf):
    for job in jobs:
        before = [each for each in jobs[: job.index] if each.session == job.session]
        ended = [each for each in before if each.arrival + each.duration <= job.arrival]
        job.predecessors = ended + [each for each in before if each.agent == job.agent][-1:]
        latest = max((each.arrival + each.duration for each in job.predecessors), default=0)
        job.wait = min(max(job.arrival - latest, 0), max_gap)


def simulate(jobs, replicas, route=None, max_model_len=math.inf, release=None, output_reuse=True):
    """`route(job, replicas)` gives a replica. Fills in the jobs, and returns the number of steps.

    With `release(held, replicas)` every arrival is held, until that gives it with a replica in place of a time.
    """
    held, ask_again = [], math.inf
    coming = deque(job for job in jobs if not job.predecessors)
    held_back, arrivals = [job for job in jobs if job.predecessors], 0

    def let_go(now):
        nonlocal coming
        for job in [job for job in held_back if all(each.done for each in job.predecessors)]:
            held_back.remove(job)
            job.arrival = now + job.wait
            coming = deque(sorted([*coming, job], key=lambda job: (job.arrival, job.index)))

    def send(job, replica):
        job.replica = replicas.index(replica)
        if route:
            job.routed_blocks = len(job.chain) - replica.cache.match(now, job.chain)
        replica.waiting.append(job)
        replica.sent.append(job)

    while (now := min(coming[0].arrival if coming else math.inf, ask_again, *(e.wake for e in replicas))) < math.inf:
        for replica in replicas:
            replica.now = now
            if replica.wake == now:
                replica.end_step()
        let_go(now)
        while coming and coming[0].arrival == now:
            job, first = coming.popleft(), replicas[0]
            arrivals += 1
            tokens = job.prompt + job.output
            if not job.prompt or not first.could_run(job) or tokens > max_model_len:
                job.done = True
                let_go(now)
                continue
            earlier = recognize_answer(job, first.size) if output_reuse else None
            if earlier and earlier.cached_on:
                earlier.cached_on.share_answer(earlier)
            if release:
                held.append(job)
            else:
                send(job, route(job, replicas) if route else replicas[(arrivals - 1) % len(replicas)])
        while isinstance(ask_again := release(held, replicas) if held else math.inf, tuple):
            held.remove(ask_again[0])
            send(*ask_again)
        for replica in replicas:
            if not replica.given:
                replica.start_step()
    return sum(replica.steps for replica in replicas)


# The routers and an admission rule. Those with random ties take what draws them.


def load_of(replica):
    return len(replica.waiting) + len(replica.running)


def least_loaded(job, replicas):
    return min(replicas, key=load_of)


def sticky(job, replicas):
    home = (replica for replica in replicas if any(each.session == job.session for each in replica.sent))
    return next(home, None) or least_loaded(job, replicas)


def sglang(job, replicas, imbalance=64):
    loads = list(map(load_of, replicas))
    sent = {each: len({block for other in each.sent for block in other.chain} & set(job.chain)) for each in replicas}
    balanced = max(loads) - min(loads) <= imbalance or max(loads) <= 1.5 * min(loads)
    if balanced and max(sent.values()) * replicas[0].size > 0.3 * job.prompt:
        return least_loaded(job, [each for each in replicas if sent[each] == max(sent.values())])
    return least_loaded(job, replicas)


def best_of(scores, draw):
    return draw.choice([replica for replica, score in scores.items() if score == max(scores.values())])


def dynamo(job, replicas, draw):
    def cost(replica):
        tiers = (replica.cache, 1), (replica.host, 0.75), (replica.disk, 0.25)
        matches = [(tier.match(replica.now, job.chain), credit) for tier, credit in tiers if tier]
        credit = sum(
            max([0, *(credit for blocks, credit in matches if blocks > depth)]) for depth in range(len(job.chain))
        )
        to_compute = sum(each.routed_blocks for each in replica.waiting)
        to_compute += sum(
            max(len(each.chain) - each.computed // replica.size, 0) for each in replica.running if not each.decodes
        )
        distinct = {block for each in [*replica.waiting, *replica.running, job] for block in each.chain}
        return max(0, to_compute + len(job.chain) - credit) + len(distinct)

    return best_of({replica: -cost(replica) for replica in replicas}, draw)


def llm_d(job, replicas, draw):
    queues = [len(replica.waiting) for replica in replicas]

    def score(replica):
        prefix = 3 * replica.cache.match(replica.now, job.chain) / max(len(job.chain), 1)
        queue = (max(queues) - len(replica.waiting)) / (max(queues) - min(queues)) if len(set(queues)) > 1 else 1
        return prefix + 2 * replica.cache.available() / replica.capacity + 2 * queue

    return best_of({replica: score(replica) for replica in replicas}, draw)


def llm_d_affinity(job, replicas, draw, penalty=286_704, tokens=131_072):
    size = replicas[0].size
    head = job.chain[: tokens // size]

    def matched(replica):
        record = PlainLru(replica.capacity)
        for each in replica.sent:
            chain = each.chain[: min(tokens // size, replica.capacity)]
            record.release(0, record.admit(0, chain, -1, None, None, len(chain), len(chain)), None)
        return record.match(0, head)

    backlog = {each: sum(sent.uncached for sent in each.sent if sent.first_token is None) for each in replicas}
    kept = [each for each in replicas if matched(each) >= 0.8 * len(head)]
    others = [backlog[each] for each in replicas if each not in kept]
    if not kept or (others and min(backlog[each] for each in kept) > min(others) + penalty):
        kept = replicas
    chosen = best_of({each: size * matched(each) - job.prompt - backlog[each] for each in kept}, draw)
    job.uncached = job.prompt - size * matched(chosen)
    return chosen


def longest_prefix(waiting, replica):
    return max(waiting, key=lambda job: replica.cache.match(replica.now, job.chain))
