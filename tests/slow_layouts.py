"""Speculation, SGLang's scheduler, data-parallel ranks, prefill workers and the shared pool, a step at a time.

It shares no code with the engine. A request has a `Stay` for each rank that it is on.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from fractions import Fraction

from slow_engine import Job, known_chain, recognize_answer
from slow_tiers import as_tier

NOTHING_KNOWN = {"tool": 0, "stop": 0}


@dataclass(eq=False)
class Stay:
    job: Job
    rank: "Rank"
    source: "Stay | None" = None
    computed: int = 0
    blocks: int = 0
    slots: int = 0
    ticket: int = -1
    decodes: bool = False
    in_transit: bool = False
    stored: list = field(default_factory=list)

    @property
    def known(self):
        return self.job.prompt + self.job.sampled


@dataclass(eq=False)
class Group:
    """Ranks that step together."""

    ranks: list
    timing: dict
    wake: float = math.inf
    busy: bool = False
    steps: int = 0

    def poke(self, time):
        self.wake = self.wake if self.busy else min(self.wake, time)

    def start(self, now):
        timing, asked = self.timing, [rank.form_step(now) for rank in self.ranks]
        tokens = [sum(n for _, n in rank.given) for rank in self.ranks]
        self.busy, self.wake = any(tokens), min(asked)
        if not self.busy:
            return
        chunks = any(n > 1 and not stay.decodes for rank in self.ranks for stay, n in rank.given)
        padded = not chunks and max(tokens) <= timing.get("graph_tokens", 0)
        experts = timing.get("expert_token_ps", 0) * (len(tokens) * max(tokens) if padded else sum(tokens))
        loading = max(
            sum(timing[f"{name}_token_ps"] * n // 10**6 for name, n in rank.loaded.items()) for rank in self.ranks
        )
        self.wake = now + (max(rank.step_ps() for rank in self.ranks) + experts) // 10**6 + loading

    def end(self, now):
        self.steps, self.busy, self.wake = self.steps + self.busy, False, math.inf
        for rank in self.ranks:
            rank.end_step(now)


class Rank:
    """vLLM's scheduler. `tiers` are (name, cache), and `choose` is an admission rule."""

    caches_answers = True

    def __init__(self, cluster, cache, tiers, budget, seqs, only_prefills, choose=None):
        self.cluster, self.cache, self.tiers, self.budget, self.seqs = cluster, cache, tiers, budget, seqs
        self.size, self.timing, self.only_prefills, self.choose = cluster.size, cluster.timing, only_prefills, choose
        self.drafts = 0 if only_prefills else cluster.drafts
        self.waiting, self.active, self.parked, self.landed, self.given = deque(), [], [], deque(), []
        self.reserved = self.link_free = 0
        self.sent, self.full = [], False

    @property
    def running(self):
        return [*self.active, *self.parked, *self.landed, *[None] * self.reserved]

    def ceil(self, tokens):
        return -(-tokens // self.size)

    def filled(self, stay, tokens):
        return (min(tokens, stay.known - 1) if self.drafts else tokens) // self.size

    def left(self):
        return self.budget - sum(n for _, n in self.given)

    def unfinished(self):
        given = dict(self.given)
        return [stay for stay in self.active if not stay.decodes and stay.computed + given.get(stay, 0) < stay.known]

    def allocate(self, stay, tokens):
        slots = max(self.ceil(stay.computed + tokens + self.drafts), stay.slots)
        blocks = max(self.filled(stay, stay.computed + tokens), stay.blocks)
        if slots > stay.slots and slots - stay.slots > self.cache.available():
            return False
        if (blocks, slots) != (stay.blocks, stay.slots):
            stay.blocks, stay.slots = blocks, slots
            self.cache.extend(self.now, stay.ticket, blocks, slots)
        return True

    def form_step(self, now):
        self.now, self.loaded, self.preempted = now, Counter(), True
        while self.preempted and not self.given:
            self.preempted = False
            self.schedule()
        return min((stay.lands for stay in self.parked), default=math.inf)

    def schedule(self):
        for stay in list(self.active):
            tokens = min(1 + self.drafts if stay.decodes else stay.known - stay.computed, self.left())
            while tokens and stay in self.active and not self.allocate(stay, tokens):
                self.preempt(self.active[-1], self.waiting.appendleft)
            if tokens and stay in self.active:
                self.given.append((stay, tokens))
        if not self.preempted and self.resume():
            while (stay := self.candidate()) and self.has_room(stay):
                self.admit(stay)

    def resume(self):
        while self.landed and self.left() > 0 and not self.unfinished():
            stay = self.landed[0]
            fits = self.allocate(stay, tokens := min(stay.known - stay.computed, self.left()))
            if not fits and self.active:
                return False
            self.active.append(self.landed.popleft())
            self.given.append((stay, tokens)) if fits else self.preempt(stay, self.waiting.appendleft)
        return not self.landed

    def candidate(self):
        if not self.waiting or self.preempted or self.unfinished() or not self.left() or len(self.running) >= self.seqs:
            return None
        if not self.choose or self.waiting[0].job.preemptions:
            return self.waiting[0]
        chosen = self.choose([stay.job for stay in self.waiting], self)
        return next(stay for stay in self.waiting if stay.job is chosen)

    def has_room(self, stay, spare=0):
        needed = self.ceil(stay.known + self.drafts) - self.cache.pinned_prefix(known_chain(stay.job, self.size))
        return needed + spare <= self.cache.available()

    def take(self, stay, blocks, slots):
        stay.blocks, stay.slots, job = blocks, slots, stay.job
        stay.ticket = self.cache.admit(
            self.now, known_chain(job, self.size), stay.ticket, told(job), self.ceil(stay.known), blocks, slots
        )
        if not self.only_prefills:
            job.cached_on = stay
            if job.answer:
                self.cache.share_answer(self.now, stay.ticket, job.chain + job.answer)

    def park(self, stay, microseconds):
        stay.lands = self.link_free = max(self.link_free, self.now) + microseconds
        self.parked.append(stay)

    def admit(self, stay):
        job, size, timing = stay.job, self.size, self.timing
        self.waiting.remove(stay)
        present = self.cache.match(self.now, known_chain(job, size), stay.ticket)
        if stay.in_transit:
            self.take(stay, present, self.ceil(job.prompt + self.drafts))
            stay.computed, job.transferred = job.prompt - 1, job.prompt - size * present
            return self.park(stay, timing["transfer_token_ps"] * job.transferred // 10**6)
        usable, gains, loads, wait = (stay.known - 1) // size, {}, {}, 0
        for name, tier in self.tiers:
            tier.before_lookup()
            reach, ps = max(tier.match(self.now, job.chain), present), timing[f"{name}_token_ps"]
            n, c = size * (reach - present), size * present
            if name != "host" and timing["token_ps"] + timing["attention_pair_ps"] * (c + (n + 1) / 2) < ps:
                continue
            gains[name] = size * (min(reach, usable) - min(present, usable))
            loads[name], present = n, reach
        if timing.get("pool_token_ps", 0) * loads.get("pool", 0) >= 10**6:
            wait = sum(timing[f"{name}_token_ps"] * n // 10**6 for name, n in loads.items())
        else:
            self.loaded.update({name: n for name, n in loads.items() if name != "pool"})
        stay.computed = size * min(present, usable)
        if job.scheduled is None:
            job.scheduled, job.hits = (
                self.now,
                (stay.computed, *(gains.get(name, 0) for name in ("host", "disk", "pool"))),
            )
        tokens = 0 if wait else min(stay.known - stay.computed, self.left())
        blocks = max(present, self.filled(stay, stay.computed + tokens))
        self.take(stay, blocks, max(blocks, self.ceil(stay.computed + tokens + self.drafts)))
        if wait:
            return self.park(stay, wait)
        self.active.append(stay)
        return self.given.append((stay, tokens))

    def step_ps(self):
        timing, ps = self.timing, self.timing["step_ps"]
        for stay, n in self.given:
            c, span = stay.computed, timing.get("span", 0)
            if stay.decodes or n == 1:
                ps += timing["kv_read_ps"] * (c + n) + timing.get("span_read_ps", 0) * min(c + n, span)
            else:
                ps += timing["attention_pair_ps"] * (n * c + n * (n + 1) // 2)
                ps += timing.get("span_pair_ps", 0) * sum(min(c + each, span) for each in range(1, n + 1))
            ps += timing["token_ps"] * n
        return ps if self.given else 0

    def end_step(self, now):
        self.now, given, self.given = now, self.given, []
        for stay, tokens in given:
            job = stay.job
            if stay.decodes:
                job.decode_steps += 1
                gain = math.floor(job.decode_steps * self.cluster.accepted)
                gain = min(gain - math.floor((job.decode_steps - 1) * self.cluster.accepted), tokens)
                stay.computed, job.sampled = stay.computed + gain, min(job.sampled + gain, job.output)
                if job.sampled == job.output:
                    self.finish(stay)
            else:
                stay.computed += tokens
                if stay.computed == stay.known:
                    self.sample(stay)
        for stay in sorted(self.parked, key=lambda stay: (stay.lands, stay.job.number)):
            if stay.lands <= now:
                self.parked.remove(stay)
                self.land(stay)

    def land(self, stay):
        self.landed.append(stay)
        if stay.in_transit:
            self.unpin(stay)

    def unpin(self, stay):
        source, stay.in_transit = stay.source.rank, False
        source.now = self.now
        source.release(stay.source, {"output_tokens": 1, "preempted": False})
        source.group.poke(self.now)

    def sample(self, stay):
        job = stay.job
        for _, tier in self.tiers:
            kept = tier.blocks_to_write(job.chain, stay.blocks)
            stay.stored.append(tier.store(self.now, job.chain, told(job), kept))
        if self.only_prefills:
            self.active.remove(stay)
            self.full = False
            return self.hand_over(stay)
        job.first_token = self.now if job.first_token is None else job.first_token
        job.sampled, stay.decodes = job.sampled + 1, True
        return self.finish(stay) if job.sampled == job.output else None

    def hand_over(self, stay):
        target = self.cluster.pick(stay.job, self.cluster.decode)
        stay.job.replica = target.number
        target.waiting.append(Stay(stay.job, target, stay, in_transit=True))
        target.group.poke(self.now)

    def preempt(self, stay, requeue):
        self.active.remove(stay)
        self.release(stay, {"output_tokens": stay.job.sampled, "preempted": True})
        stay.job.preemptions, stay.decodes, self.preempted = stay.job.preemptions + 1, False, True
        requeue(stay)

    def finish(self, stay):
        if self.caches_answers:
            stay.blocks = max((stay.job.prompt + stay.job.output - 1) // self.size, stay.blocks)
            self.cache.extend(self.now, stay.ticket, stay.blocks, stay.slots)
        stay.job.finish, stay.job.done = self.now, True
        self.active.remove(stay)
        self.release(stay, {"output_tokens": stay.job.output, "preempted": False})
        for stored in stay.stored:
            stored.share_answer(self.now, stay.job.answer)
        if stay.source and self.cluster.has_rules:
            stay.source.rank.group.poke(self.now)

    def release(self, stay, outcome):
        self.cache.release(self.now, stay.ticket, outcome | NOTHING_KNOWN)
        for stored in stay.stored:
            stored.release(self.now, outcome | NOTHING_KNOWN, stay.ticket, stay.blocks)
        if outcome["preempted"]:
            stay.stored = []
        self.full = False


class SglangRank(Rank):
    def __init__(self, *settings):
        super().__init__(*settings)
        self.ratio = self.first_ratio = 0.7 * (0.3 if self.cluster.ranks_of(self.only_prefills) > 1 else 1)
        self.decayed = 0

    def filled(self, stay, tokens):
        return min(super().filled(stay, tokens), len(stay.job.chain))

    def limit(self, stay):
        return max(self.cluster.output_limit, stay.job.output)

    def reserve(self, stay):
        return 0 if self.only_prefills else min(4096, self.limit(stay) - stay.job.sampled)

    def retract(self, stay):
        self.preempt(stay, self.waiting.appendleft if self.choose else self.waiting.append)

    def schedule(self):
        if not self.running and not self.waiting:
            self.ratio, self.decayed = self.first_ratio, 0
        for stay in self.unfinished():
            tokens = min(stay.known - stay.computed, self.left())
            self.given.append((stay, tokens)) if self.allocate(stay, tokens) else self.retract(stay)
        if self.resume() and not self.full:
            self.admit_waiting()
        if not self.given:
            self.decode()

    def admit_waiting(self):
        least = 0.14 * self.first_ratio
        ratio = max(self.ratio - self.decayed * (self.first_ratio - least) / 600, least)
        kept_free = ratio * sum(map(self.reserve, self.active))
        while stay := self.candidate():
            kept_free += self.reserve(stay)
            self.full = not self.has_room(stay, math.ceil(kept_free / self.size) if self.running else 0)
            if self.full or (self.only_prefills and not self.decode_side_has_room(stay)):
                break
            self.admit(stay)

    def decode(self):
        before = len(self.active)
        for stay in list(self.active):
            while stay in self.active and not self.allocate(stay, 1 + self.drafts):
                self.retract(min(reversed(self.active), key=lambda each: (each.job.sampled, -each.job.prompt)))
        self.given = [(stay, 1 + self.drafts) for stay in self.active]
        self.decayed += bool(self.active)
        if len(self.active) < before:
            expected = sum(stay.job.sampled + 20 for stay in self.active)
            self.ratio, self.decayed = min(expected / max(sum(map(self.limit, self.active)), 1), 1), 0

    def decode_side_has_room(self, stay):
        job = stay.job
        if not hasattr(job, "there"):
            job.there = Stay(job, self.cluster.pick(job, self.cluster.decode), stay)
        there, target = job.there, job.there.rank
        if there.ticket < 0:
            if target.waiting or len(target.running) >= target.seqs or not target.has_room(there):
                self.cluster.held_up.add(self.group)
                return False
            target.now, target.reserved, job.transferred = self.now, target.reserved + 1, job.prompt
            job.replica = target.number
            target.take(there, 0, 0)
            target.park(there, self.timing["transfer_token_ps"] * job.prompt // 10**6)
            target.parked.remove(there)
        return True

    def hand_over(self, stay):
        job, there = stay.job, stay.job.there
        last_chunk = self.timing["transfer_token_ps"] * min(job.prompt - job.hits[0], self.budget) // 10**6
        there.lands, there.computed, there.in_transit = max(there.lands, self.now + last_chunk), job.prompt, True
        there.rank.reserved -= 1
        there.rank.parked.append(there)
        there.rank.group.poke(there.lands)


class SglangDecodeRank(SglangRank):
    """It keeps no prefix cache."""

    caches_answers = False

    def to_start(self, stay):
        return min(self.ceil(stay.known + 512 + self.drafts), self.cache.capacity)

    def has_room(self, stay, spare=0):
        return self.to_start(stay) + spare <= self.cache.available()

    def filled(self, stay, tokens):
        return 0

    def take(self, stay, blocks, slots):
        stay.blocks, stay.slots = 0, self.to_start(stay)
        stay.ticket = self.cache.admit(self.now, (), -1, told(stay.job), 0, 0, stay.slots)

    def land(self, stay):
        self.unpin(stay)
        self.active.append(stay)
        self.sample(stay)

    def finish(self, stay):
        super().finish(stay)
        while self.cluster.held_up:
            self.cluster.held_up.pop().poke(self.now)


def told(job):
    labels = {"session": job.session, "agent": job.agent, "kind": 0, "hint": math.nan}
    return labels | {"blocks": len(job.chain), "input_tokens": job.prompt}


@dataclass
class Workers:
    replicas: int
    ranks_each: int
    capacity: int
    ranks: list = field(default_factory=list)
    turns: dict = field(default_factory=dict)


@dataclass(kw_only=True)
class Cluster:
    """`decode` are all the replicas where there is no `prefill`. Sizes are a replica's, but for the pool."""

    make_cache: object
    size: int
    timing: dict
    decode: Workers
    prefill: Workers | None
    tier_sizes: dict
    budget: int
    seqs: int
    engine: str = "vllm"
    drafts: int = 0
    accepted: Fraction = Fraction(1)
    output_limit: int = 0
    together: bool = True
    route: object = None
    choose: object = None
    max_model_len: float = math.inf
    api_servers: int = 1
    threads: int = 1
    output_reuse: bool = True
    write_back: bool = False

    def __post_init__(self):
        self.groups, self.held_up, self.has_rules = [], set(), bool(self.route or self.choose)
        pool = self.make_tier(self.tier_sizes["pool"]) if self.tier_sizes["pool"] else None
        self.entry = self.prefill or self.decode
        self.threads_free_at = [0] * self.entry.replicas * self.api_servers * self.threads
        for side in filter(None, (self.decode, self.prefill)):
            kind = Rank if self.engine == "vllm" else SglangRank if side is self.entry else SglangDecodeRank
            budget = max(self.budget // side.ranks_each, 1) if self.engine == "sglang" else self.budget
            sizes = {name: size for name, size in self.tier_sizes.items() if size and side is self.entry}
            for _ in range(side.replicas * side.ranks_each):
                cache = self.make_cache(side.capacity // side.ranks_each)
                tiers = []
                for name, size in sizes.items():
                    source = cache if name == "host" and self.write_back else None
                    tiers.append((name, pool if name == "pool" else self.make_tier(size // side.ranks_each, source)))
                rules = self.choose if side is self.entry else None
                side.ranks.append(kind(self, cache, tiers, budget, self.seqs, side is self.prefill, rules))
            for number, rank in enumerate(side.ranks):
                rank.number = number
            each = side.ranks_each if self.together else 1
            self.groups += [Group(side.ranks[at : at + each], self.timing) for at in range(0, len(side.ranks), each)]
        for group in self.groups:
            for rank in group.ranks:
                rank.group = group

    def make_tier(self, size, written_back_from=None):
        keeps_answers = self.engine == "sglang" or written_back_from is not None
        return as_tier(self.make_cache(size), written_back_from, keeps_answers)

    def ranks_of(self, only_prefills):
        return (self.prefill if only_prefills else self.decode).ranks_each

    def pick(self, job, side):
        def load(rank):
            held = 1 - rank.cache.available() / rank.cache.capacity
            return round(len(rank.running) + len(rank.waiting) * (1 + 6 * max(held - 0.5, 0)), 9)

        if self.route:
            rank = self.route(job, side.ranks)
        else:
            replica = job.number % side.replicas
            own, turn = side.ranks[replica * side.ranks_each :][: side.ranks_each], side.turns.get(replica, 0)
            rank = min(own[turn:] + own[:turn], key=load) if self.engine == "vllm" else own[turn]
            side.turns[replica] = (own.index(rank) + 1) % len(own)
        rank.sent.append(job)
        return rank

    def could_run(self, job):
        last = job.prompt + job.output - 1 + self.drafts * (2 if job.output > 1 else 1)
        needs = [(self.decode, last), *([(self.prefill, job.prompt)] if self.prefill else [])]
        return job.prompt and all(-(-tokens // self.size) <= side.capacity // side.ranks_each for side, tokens in needs)

    def is_served(self, job):
        return self.could_run(job) and job.prompt + job.output <= self.max_model_len

    def simulate(self, arrivals, until=math.inf):
        """Serve what `arrivals` sends before the time `until`. Fill in its jobs, and return the number of steps."""
        in_front_end = []
        missed_a_step = set()
        while True:
            routing_times = [job.routed_at for job in in_front_end]
            now = min(arrivals.next_time(), *routing_times, *(group.wake for group in self.groups))
            if now >= until:
                return sum(group.steps for group in self.groups)
            woken = self.end_steps(now)
            arrivals.notice_done(now)
            while arrivals.next_time() == now:
                job = arrivals.pop()
                if self.is_served(job):
                    self.share_previous_answer(job, now)
                    job.routed_at = self.tokenized_at(job, now)
                    in_front_end.append(job)
                else:
                    job.done = True
                    arrivals.notice_done(now)
            for job in [job for job in in_front_end if job.routed_at == now]:
                group = self.entry.ranks[job.number % self.entry.replicas * self.entry.ranks_each].group
                if self.timing.get("schedules_ahead") and group.busy and job.number not in missed_a_step:
                    missed_a_step.add(job.number)
                    job.routed_at = group.wake + 1
                    continue
                in_front_end.remove(job)
                rank = self.pick(job, self.entry)
                job.replica = rank.number
                rank.waiting.append(Stay(job, rank))
                rank.group.poke(now)
            woken += self.end_steps(now)
            arrivals.notice_done(now)
            for group in self.groups:
                if group in woken:
                    group.start(now)

    def tokenized_at(self, job, now):
        tokenizing_ps = self.timing.get("front_token_ps", 0) * job.prompt
        delay_ps = self.timing.get("front_ps", 0) + (self.timing.get("handover_ps", 0) if self.prefill else 0)
        start = max(now, min(self.threads_free_at))
        self.threads_free_at.remove(min(self.threads_free_at))
        self.threads_free_at.append(start + tokenizing_ps // 10**6)
        return start + (tokenizing_ps + delay_ps) // 10**6

    def share_previous_answer(self, job, now):
        earlier = recognize_answer(job, self.size) if self.output_reuse else None
        if earlier and (stay := earlier.cached_on):
            stay.rank.cache.share_answer(now, stay.ticket, earlier.chain + earlier.answer)
            for stored in stay.stored if earlier.done else ():
                stored.share_answer(now, earlier.answer)
            if stay.rank.waiting and (not earlier.done or stay.rank.choose):
                stay.rank.group.poke(now)

    def end_steps(self, now):
        ended = []
        while group := next((each for each in self.groups if each.wake == now), None):
            group.end(now)
            ended.append(group)
        return ended
