"""Mirrors a real engine's cache in a kvsim cache, so that a policy can name the blocks that the engine should give up.

The engine stays in charge. If the two ever differ, as when the engine holds a block twice, its own LRU supplies any
victim that the mirror does not name, and the difference leaves with the blocks that caused it.

The mirror has a *horizon*. Time is divided into periods, and what no request has used in the last few is forgotten.
The engine may still hold such blocks. They are its least recently used, so it gives them up first.
"""

cimport cython
from libc.math cimport NAN
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache, Departure
from kvsim.cache._horizon cimport forget_before, remembered_chains
from kvsim.cache._lanes cimport PinnedBlocks, prefix
from kvsim.cache._records cimport Arrival, Chain, DepartureRecord, Outcome
from kvsim.policy._queue_index cimport QueueIndex
from kvsim.policy._queue_needs cimport QueueNeeds
from kvsim.vllm._prompts cimport PromptIndex, id_at

from collections import deque

# The horizon is this many whole periods, and the one under way.
cdef int NUM_PERIODS = 4
# A cache numbers its requests with 32 bits, so after this many the mirror starts afresh.
cdef int32_t MAX_ADMISSIONS = INT32_MAX - (1 << 24)


@cython.final
@cython.no_gc
cdef class Entry:
    """One request, as a mirror knows it. Sizes are in blocks."""

    cdef Chain prompt
    cdef uint64_t last_id             # of its prompt, by which to tell whether that is still remembered
    cdef Chain chain                  # its prompt, and as much of its answer as some prompt has had
    cdef vector[uint64_t] answer_ids  # the blocks past `chain` that it had at its last release
    cdef list answer_hashes           # the engine's hashes of those that are still cached
    cdef Arrival arrival
    cdef int64_t waiting_since        # or -1 once it has been admitted
    cdef int32_t number               # in the cache, at its latest admission; or -1
    cdef int32_t releases_before_admission
    cdef int32_t num_expected
    cdef readonly int32_t num_hit     # at its latest admission
    cdef readonly int32_t num_blocks, num_slots
    cdef readonly bint is_running

    def describe(self, int32_t session, int32_t agent, hint):
        """Set what the policy will be told of who sent the request. `hint` is in seconds, or None."""
        self.arrival.session = session
        self.arrival.agent = agent
        self.arrival.hint = NAN if hint is None else hint


@cython.final
cdef class WaitingEntries(QueueNeeds):
    """Shows a policy the requests that wait for the cache that it serves."""

    cdef Mirror mirror

    def __init__(self, Cache cache, Mirror mirror):
        self.cache = cache
        self.mirror = mirror

    cdef int64_t waiting(self) noexcept:
        return len(self.mirror.waiting)

    cdef int64_t last_wait_us(self) noexcept:
        return self.mirror.last_wait_us

    cdef QueueIndex queue_index(self):
        return self.mirror.queue_index


@cython.final
cdef class Mirror:
    """A copy of one of the engine's caches. Call `add` for each request, `hold` as it takes room, and then `finish`.

    `policy` is a `ServedPolicy`. No method raises when it fails: the mirror tells it, and goes on with a new cache.
    The horizon is the last `horizon_requests` requests, or as many as missed `horizon_blocks`, whichever is fewer.
    """

    cdef object policy
    cdef readonly int64_t capacity
    cdef readonly int64_t now         # in microseconds
    cdef Cache cache
    cdef PromptIndex prompts
    cdef PinnedBlocks active          # the prompts of the waiting and running requests
    cdef set waiting
    cdef QueueIndex queue_index       # of `waiting`, by `id`: the preempted first, and then in order of arrival
    cdef int64_t last_wait_us         # of the request that was last admitted for the first time
    cdef dict running                 # an ordered set
    cdef dict released                # the remembered entries, by each number that they were released under
    cdef dict unshared_answers        # ordered sets of finished entries, by the first of their `answer_ids`

    # Plain LRU is what the engine does anyway, so under it no hash is kept and no victim is named.
    cdef readonly bint names_victims
    cdef readonly list victims        # the hashes of the evicted blocks, until the caller clears the list

    cdef int64_t period_requests, period_blocks
    cdef int64_t num_finished, num_missed_blocks  # in this period
    cdef object period_starts         # for each remembered period, the cache's first release in it

    def __init__(self, policy, *, int64_t capacity, int64_t horizon_requests, int64_t horizon_blocks):
        self.policy = policy
        self.capacity = capacity
        self.period_requests = horizon_requests // NUM_PERIODS
        self.period_blocks = horizon_blocks // NUM_PERIODS
        self.prompts = PromptIndex()
        self.active = PinnedBlocks(self.prompts.table)
        self.waiting = set()
        self.queue_index = QueueIndex(self.prompts.table)
        self.running = {}
        self.victims = []
        self.reset()

    # A request's life

    def advance(self, int64_t now):
        """Set the clock, and expire the blocks whose lifetime is over."""
        self.now = now
        if self.cache.next_expiry() > now:
            return
        try:
            self.cache.match(now, Chain(-1, 0), -1)
            self.collect_victims()
        except (Exception, SystemExit) as error:
            self.recover(error)

    def add(self, list hashes, int32_t num_blocks, int64_t input_tokens):
        """Return a waiting entry for a request whose prompt is the first `num_blocks` of `hashes`."""
        cdef Chain known = self.prompts.known_prefix(hashes, num_blocks)
        cdef Entry entry = Entry.__new__(Entry)
        entry.prompt = self.prompts.add(known, hashes, num_blocks)
        entry.chain = entry.prompt
        entry.last_id = self.prompts.last_id(entry.prompt)
        entry.arrival = Arrival(session=0, agent=0, kind=0, row=0, blocks=num_blocks, input_tokens=input_tokens,
                                hint=NAN)
        entry.waiting_since = self.now
        entry.number = -1
        self.active.add(entry.prompt)
        self.enqueue(entry, to_front=False)
        try:
            self.share_answers_in(entry.prompt, hashes, known)
        except (Exception, SystemExit) as error:
            self.recover(error)
        return entry

    def hold(self, Entry entry not None, int32_t num_blocks, int32_t num_slots, int32_t num_expected):
        """Let a request hold that many full blocks in that many slots, admitting it if it waits.

        `num_expected` is how many it will hold once all its known tokens are computed.
        """
        try:
            if entry.is_running:
                self.grow(entry, num_blocks, num_slots)
            else:
                if entry.waiting_since >= 0:
                    self.last_wait_us = self.now - entry.waiting_since
                    entry.waiting_since = -1
                entry.num_expected = num_expected
                entry.num_hit = self.cache.match(self.now, entry.prompt, entry.number)
                self.admit(entry, num_blocks, num_slots)
                self.dequeue(entry)
                self.running[entry] = None
                entry.is_running = True
            self.collect_victims()
        except (Exception, SystemExit) as error:
            self.recover(error)
            self.hold(entry, num_blocks, num_slots, num_expected)

    def preempt(self, Entry entry not None, list hashes, int64_t output_tokens):
        """Release a running request, and put it first in the queue."""
        self.enqueue(entry, to_front=True)
        self.release(entry, hashes, Outcome(output_tokens=output_tokens, tool=0, stop=0, preempted=True))

    def finish(self, Entry entry not None, list hashes, int64_t output_tokens):
        """Release a request for good, whether it runs or waits."""
        self.active.remove(entry.prompt)
        if entry.is_running:
            self.release(entry, hashes, Outcome(output_tokens=output_tokens, tool=0, stop=0, preempted=False))
        else:
            self.dequeue(entry)
        self.num_finished += 1
        self.num_missed_blocks += max(entry.num_blocks, entry.prompt.length) - entry.num_hit
        try:
            self.offer_answer(entry, hashes)
            if self.num_finished >= self.period_requests or self.num_missed_blocks >= self.period_blocks:
                self.end_period()
        except (Exception, SystemExit) as error:
            self.recover(error)

    def reset(self):
        """Start again with a new instance of the policy, and a cache that holds only the running requests."""
        cdef Entry entry
        if self.cache is not None:
            self.cache.forget_hooks()
        self.cache = self.policy.new_cache(self.capacity, self.prompts.table, self.needs_of)
        self.names_victims = self.cache.overridden
        self.cache.recording = True
        self.released = {}
        self.unshared_answers = {}
        self.prompts.drop_all_hashes()
        self.period_starts = deque([1])
        for entry in [*self.waiting, *self.running]:
            self.forget_number(entry)
            entry.num_hit = 0
        self.forget_prompts()
        try:
            for entry in self.running:
                self.admit(entry, entry.num_blocks, entry.num_slots)
        except (Exception, SystemExit) as error:
            self.recover(error)

    # Questions

    @property
    def available(self):
        """The slots that are empty or hold an idle block."""
        return self.cache.available()

    @property
    def num_waiting(self):
        return len(self.waiting)

    @property
    def num_running(self):
        return len(self.running)

    def matched(self, Entry entry not None):
        """Return how many leading blocks of the request's prompt are cached."""
        return self.cache.index.resident(self.cache.index.known_prefix(self.prompt_of(entry)), self.cache.nodes)

    def pinned(self, Entry entry not None):
        """Return how many leading blocks of the request's prompt are in use."""
        return self.cache.pinned_prefix(self.prompt_of(entry))

    def active_blocks_with(self, Entry entry not None):
        """Return the distinct prompt blocks of the waiting and running requests, if this one joined them."""
        return self.active.blocks + entry.prompt.length - self.active.overlap(self.prompt_of(entry))

    def prompt_hashes(self, Entry entry not None):
        """Return a hash for each block of the request's prompt, which another mirror can take."""
        return self.prompts.short_hashes(self.prompt_of(entry))

    def matched_hashes(self, list hashes):
        """Return how many leading blocks of a prompt are cached, without remembering that prompt."""
        return self.cache.match(self.now, self.prompts.known_prefix(hashes, len(hashes)), -1)

    def replace_last_user(self, Entry entry not None, user):
        """Make `user` the last user of the request's prompt. `PromptIndex.replace_last_user` says what is returned."""
        return self.prompts.replace_last_user(entry.prompt, user)

    def needs_of(self, Cache cache):
        """Return the view of the waiting requests for this cache's policy."""
        return WaitingEntries(cache, self)

    cdef Chain prompt_of(self, Entry entry) noexcept:
        """Return the request's prompt, or an empty chain if it finished so long ago that it is forgotten."""
        return entry.prompt if self.prompts.still_has(entry.prompt, entry.last_id) else Chain(-1, 0)

    # The queue

    cdef int enqueue(self, Entry entry, bint to_front) except -1:
        """Put a request at the front or the back of the queue."""
        cdef int32_t private_node = self.cache.holdings[entry.number].private_node if entry.number >= 0 else 0
        self.waiting.add(entry)
        return self.queue_index.add(id(entry), entry.prompt, private_node, to_front)

    cdef int dequeue(self, Entry entry) except -1:
        """Take a request out of the queue."""
        self.waiting.remove(entry)
        return self.queue_index.remove(id(entry))

    cdef int forget_number(self, Entry entry) except -1:
        """Note that the cache no longer knows the request, and so has none of its output."""
        entry.number = -1
        return self.queue_index.update(id(entry), entry.prompt, private_node=0)

    # Telling the cache

    cdef int recover(self, error) except -1:
        """Report that a call into the cache failed, and replace the cache, which may have been left half changed."""
        self.policy.fail(error)
        self.reset()
        return 0

    # The mirror pins every block that it has of a prompt, where the engine may pin fewer, as for a request that must
    # not read from the cache. So the next two take no more than fits.

    cdef int admit(self, Entry entry, int32_t num_blocks, int32_t num_slots) except -1:
        """Give a request a new number in the cache, and pin its blocks."""
        cdef int64_t room = self.cache.available() + self.cache.pinned_prefix(entry.prompt)
        num_blocks = max(min(num_blocks, room), self.cache.match(self.now, entry.prompt, entry.number))
        num_slots = max(min(num_slots, room), num_blocks)
        # The policy makes its notes on the blocks that it is shown now, and the answer inherits those of the last.
        cdef int32_t num_expected = max(entry.num_expected, num_blocks, entry.prompt.length, 1)
        entry.number = self.cache.admit(
            self.now, entry.prompt, entry.number, entry.arrival, num_expected, num_blocks, num_slots)
        entry.releases_before_admission = self.cache.num_releases
        entry.num_blocks = num_blocks
        entry.num_slots = num_slots
        return 0

    cdef int grow(self, Entry entry, int32_t num_blocks, int32_t num_slots) except -1:
        """Pin more blocks for a running request."""
        num_slots = min(max(num_slots, entry.num_slots), entry.num_slots + self.cache.available())
        num_blocks = min(max(num_blocks, entry.num_blocks), num_slots)
        self.cache.extend(self.now, entry.number, num_blocks, num_slots)
        entry.num_blocks = num_blocks
        entry.num_slots = num_slots
        return 0

    cdef int release(self, Entry entry, list hashes, Outcome outcome) except -1:
        """Unpin a running request, and note the hashes of the blocks that it has added."""
        cdef int32_t num_hashed = min(entry.num_blocks, len(hashes))
        cdef int32_t position
        cdef Chain prompt
        del self.running[entry]
        entry.is_running = False
        entry.answer_ids.clear()
        for position in range(entry.prompt.length, num_hashed):
            entry.answer_ids.push_back(id_at(hashes, position))
        if self.names_victims:
            prompt = prefix(self.prompts.table, entry.prompt, num_hashed)
            self.prompts.keep_hashes(prompt, hashes[entry.num_hit:prompt.length])
            entry.answer_hashes = hashes[entry.prompt.length:num_hashed]
        self.released[entry.number] = entry
        try:
            self.cache.release(self.now, entry.number, outcome)
        except (Exception, SystemExit) as error:
            self.forget_number(entry)
            self.recover(error)
        return 0

    cdef int collect_victims(self) except -1:
        """Add to `victims` the blocks that have left the cache since the last call."""
        cdef DepartureRecord departure
        cdef Entry last_user
        cdef list hashes
        cdef int32_t num_answer_blocks_left
        if not self.names_victims:
            self.cache.records.clear()
        for departure in self.cache.records:
            # The blocks are on the path of the request that released them last.
            last_user = self.released[departure.last_user]
            hashes = []
            if departure.stop > last_user.chain.length:
                num_answer_blocks_left = max(departure.start - last_user.chain.length, 0)
                while len(last_user.answer_hashes) > num_answer_blocks_left:
                    hashes.append(last_user.answer_hashes.pop())
            hashes += self.prompts.take_hashes(
                prefix(self.prompts.table, last_user.chain, departure.stop), departure.start)
            if departure.departure != Departure.FORGOTTEN:
                self.victims += hashes
        self.cache.records.clear()
        return 0

    # Answers that come back in a later prompt

    cdef int offer_answer(self, Entry entry, list hashes) except -1:
        """Share as much of a finished request's answer as some prompt has had, and let later prompts find the rest."""
        if entry.number < 0 or entry.answer_ids.empty():
            return 0
        cdef int32_t num_hashed = min(entry.prompt.length + <int32_t>entry.answer_ids.size(), len(hashes))
        return self.share_answer(entry, self.prompts.known_prefix(hashes, num_hashed))

    cdef int share_answers_in(self, Chain prompt, list hashes, Chain known) except -1:
        """Share the answers that a new prompt holds. They can begin only where it leaves the `known` prompts."""
        cdef Entry earlier
        cdef int32_t depth, last_depth
        if known.length == prompt.length:
            return 0
        for earlier in self.unshared_answers.pop(id_at(hashes, known.length), ()):
            if earlier.chain.length != known.length:
                # Another block has the same id.
                continue
            depth = known.length
            last_depth = min(prompt.length, known.length + <int32_t>earlier.answer_ids.size())
            while depth < last_depth and earlier.answer_ids[depth - known.length] == id_at(hashes, depth):
                depth += 1
            self.share_answer(earlier, prefix(self.prompts.table, prompt, depth))
        return 0

    cdef int share_answer(self, Entry entry, Chain chain) except -1:
        """Make a finished request's answer part of the tree as far as `chain` goes, and list the rest as unshared."""
        cdef int32_t num_shared = chain.length - entry.chain.length
        if num_shared > 0 and prefix(self.prompts.table, chain, entry.chain.length).lane == entry.chain.lane:
            self.cache.share_answer(self.now, entry.number, chain)
            if entry.answer_hashes:
                shared_hashes = entry.answer_hashes[:num_shared]
                del entry.answer_hashes[:num_shared]
                self.prompts.keep_hashes(
                    prefix(self.prompts.table, chain, entry.chain.length + len(shared_hashes)), shared_hashes)
            entry.chain = chain
            entry.answer_ids.erase(entry.answer_ids.begin(), entry.answer_ids.begin() + num_shared)
            entry.answer_ids.shrink_to_fit()
        if not entry.answer_ids.empty():
            self.unshared_answers.setdefault(entry.answer_ids[0], {})[entry] = None
        return 0

    # The horizon

    cdef int end_period(self) except -1:
        """Begin a new period, and forget what was last used in the one that thereby passes the horizon."""
        self.num_finished = 0
        self.num_missed_blocks = 0
        if self.cache.num_requests > MAX_ADMISSIONS:
            self.reset()
            return 0
        self.period_starts.append(self.cache.num_releases + 1)
        if len(self.period_starts) <= NUM_PERIODS + 1:
            return 0
        cdef int32_t old_start = self.period_starts.popleft()
        cdef int32_t new_start = self.period_starts[0]
        cdef int32_t release
        numbers = [self.cache.request_by_recency[release] for release in range(old_start, new_start)]
        self.readmit_older_than(new_start)
        forget_before(self.cache, new_start)
        self.collect_victims()
        for number in numbers:
            self.forget_release(number)
        return self.forget_prompts()

    cdef int readmit_older_than(self, int32_t release) except -1:
        """Preempt and admit again the requests that have run since before this release, or they would hold it back."""
        cdef Entry entry
        for entry in self.running:
            if entry.releases_before_admission < release:
                self.released[entry.number] = entry
                self.cache.release(self.now, entry.number, Outcome(output_tokens=0, tool=0, stop=0, preempted=True))
                self.admit(entry, entry.num_blocks, entry.num_slots)
        return 0

    cdef int forget_release(self, int32_t number) except -1:
        """Drop the entry that was released under a number which the cache has forgotten."""
        cdef Entry entry = self.released.pop(number)
        if entry.number != number:
            return 0
        self.forget_number(entry)
        if not entry.answer_ids.empty():
            same_opening = self.unshared_answers.pop(entry.answer_ids[0], {})
            same_opening.pop(entry, None)
            if same_opening:
                self.unshared_answers[entry.answer_ids[0]] = same_opening
        return 0

    cdef int forget_prompts(self) except -1:
        """Drop the blocks that neither the cache nor an unfinished request knows of."""
        cdef vector[Chain] chains = remembered_chains(self.cache)
        cdef Entry entry
        for entry in [*self.waiting, *self.running]:
            chains.push_back(entry.prompt)
        return self.prompts.keep_only(chains)
