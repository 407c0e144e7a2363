"""A slow reference for the cache's calls, from `match` to `share_answer`, which works a block at a time.

It has views of its own, so that any policy can be tried on it. A block is the tuple of ids from the root to it, and a
node is a list of blocks. Every block of a request is pinned, counted and stamped, where the real cache touches only
the deepest node.
"""

import itertools
import math
from collections import Counter, defaultdict
from types import SimpleNamespace

from slow_model import blocks_of


class SlowNode:
    """A node of the tree, with the attributes of `kvsim.Leaf`."""

    def __init__(self, cache, parent, blocks):
        self.cache = cache
        self.id = len(cache.nodes)
        self.parent = parent or self
        self.blocks = blocks
        self.start = len(blocks[0]) - 1 if blocks else 0
        self.tag = self.value = self.stamp = 0
        self.admitted = 0
        self.uses_before = 0
        self.queue = -1
        self.priority = 0
        self.ranked_size = 0
        cache.nodes.append(self)
        cache.node_of.update(dict.fromkeys(blocks, self))

    is_checkpoint = False
    size = property(lambda self: sum(b in self.cache.resident or b in self.cache.shown for b in self.blocks))
    depth = property(lambda self: self.start + self.size)
    evictable = property(lambda self: self.queue >= 0)
    uses = property(lambda self: self.cache.uses[self.blocks[0]])
    hits = property(lambda self: max(self.uses - self.uses_before - 1, 0))
    recency = property(lambda self: self.cache.recency[self.blocks[0]])
    last = property(lambda self: self.cache.released[self.recency - 1])
    last_used = property(lambda self: self.last.end)
    idle = property(lambda self: (self.cache.time - self.last.ended_at) / 1e6)
    session = property(lambda self: self.last.session)
    agent = property(lambda self: self.last.agent)
    turn = property(lambda self: self.last.turn)
    stop = property(lambda self: self.last.stop)

    @property
    def cost(self):
        return 1 + (self.depth * self.cache.block_size - (self.cache.block_size + 1) / 2) / 50_000

    def place(self, queue, priority):
        assert self.evictable
        self.queue = queue
        self.priority = priority


class SlowRequest(SimpleNamespace):
    """A request, with the attributes of `kvsim.Request`."""

    @property
    def leaf(self):
        return self.cache.node_of[self.path[self.shown_blocks - 1]] if self.shown_blocks else self.cache.nodes[0]


class SlowCache:
    """The cache, which is also the policy's `self.cache`.

    `samples` are the ids of the leaves that `sample` returns in turn, since a random choice has no right answer.
    """

    def __init__(self, capacity, policy, block_size=1, samples=()):
        self.capacity = capacity
        self.policy = policy
        self.block_size = block_size
        self.samples = iter(samples)
        policy.cache = self
        self.time = 0
        self.resident = set()
        self.shown = set()  # Blocks that the policy sees as cached while it is told of an arrival.
        self.spare_slots = 0  # Slots that requests hold besides their full blocks.
        # By block:
        self.pins = Counter()
        self.uses = Counter()
        self.deadline = Counter()
        self.recency = {}
        self.last_user = {}
        self.node_of = {}

        self.nodes = []
        self.requests = []
        self.released = []
        self.latest = {}  # By agent: its latest request.
        self.numbers = defaultdict(dict)
        SlowNode(self, None, [])

    # What a policy sees

    last_wait = 0
    now = property(lambda self: self.time / 1e6)
    waiting = property(lambda self: len(self.waiting_paths()))
    used = property(lambda self: len(self.resident) + self.spare_slots)
    leaves = property(lambda self: len(self.all_leaves()))

    def waiting_paths(self):
        """Return the blocks of each waiting request. `slow_rules.show_queue` replaces this."""
        return []

    def all_leaves(self):
        return sorted((node for node in self.nodes if node.evictable), key=lambda node: (node.priority, node.recency))

    def count(self, queue):
        return sum(node.queue == queue for node in self.nodes)

    def first(self, queue):
        return next(node for node in self.all_leaves() if node.queue == queue)

    def last(self, queue):
        return [node for node in self.all_leaves() if node.queue == queue][-1]

    def sample(self, queue):
        return self.nodes[next(self.samples)]

    def leaf(self, number):
        return self.nodes[number]

    def request(self, number):
        return self.requests[number]

    # What a driver calls

    def path(self, chain, earlier):
        """Return the chain's blocks, followed by the private blocks of request `earlier`, unless that is -1."""
        if earlier < 0 or len(chain) < self.requests[earlier].shared:
            return blocks_of(chain)
        return blocks_of(chain) + self.requests[earlier].path[len(chain) :]

    def match(self, now, chain, earlier=-1):
        self.expire(now)
        return len(list(itertools.takewhile(self.resident.__contains__, self.path(chain, earlier))))

    def pinned_prefix(self, chain):
        return sum(self.pins[block] > 0 for block in blocks_of(chain))

    def available(self):
        return self.capacity - len(+self.pins) - self.spare_slots

    def admit(self, now, chain, earlier, arrival, expected, blocks, slots):
        hit = self.match(now, chain, earlier)
        path = self.path(chain, earlier)
        self.add_path(path[: len(chain)])
        reused = path[: min(expected, len(chain))]
        self.split_after(reused)

        request = self.new_request(arrival, path, len(chain), expected, hit)
        self.hold(request, blocks, slots)
        self.announce(request, reused)
        self.make_room()
        return request.index

    def extend(self, now, number, blocks, slots):
        if slots > self.requests[number].slots:
            self.expire(now)
        self.time = now
        self.hold(self.requests[number], blocks, slots)
        self.make_room()

    def release(self, now, number, outcome):
        self.time = now
        request = self.requests[number]
        held = request.path[: request.held]
        if request.held < request.shared:
            self.split_after(held)
        self.spare_slots -= request.slots - request.held
        request.kept_blocks = request.held
        self.resize(request, request.counted, request.held)
        vars(request).update(outcome, finished=True, ended_at=now, end=self.now)
        request.duration = (now - round(request.arrival * 1e6)) / 1e6
        request.hint = None if outcome["preempted"] else request.hint
        self.released.append(request)
        self.recency.update(dict.fromkeys(held, len(self.released)))
        self.policy.on_release(request)
        lifetime = self.policy.lifetime(request)
        for block in held:
            self.deadline[block] = max(self.deadline[block], now + lifetime * 1e6)
            self.pins[block] -= 1
        self.rank_leaves()

    def share_answer(self, now, number, chain):
        request = self.requests[number]
        if len(chain) <= request.shared:
            return
        self.expire(now)
        if not request.finished:
            self.resize(request, request.counted, max(request.held, min(request.counted, request.shared)))

        if len(request.path) > request.shared:
            private = self.node_of[request.path[request.shared]]
            self.give_history_of_first_block(private)
        shared = blocks_of(chain)
        answer = shared[request.shared :]
        own = request.path[request.shared : len(chain)]
        rest = request.path[len(chain) :]
        if rest and rest[0] in self.resident:
            self.split_after(request.path[: len(chain)])
        else:
            rest = []
        if own and answer[0] not in self.node_of:
            self.rename_node(self.node_of[own[0]], answer)
        else:
            self.add_path(shared)
            self.merge([block for block in own if block in self.resident], shared, request)
        request.path = shared
        if rest:
            self.hang_under(shared[-1], rest, request)
        request.shared = len(chain)
        request.shown_blocks = min(request.shown_blocks, len(request.path))
        for block in answer:
            self.last_user[block] = max(self.last_user.get(block, -1), number)
        self.rank_leaves()

    # Helpers

    def add_path(self, path):
        """Make a node end where the path does."""
        seen = [block for block in path if block in self.node_of]
        parent = self.split_after(seen)
        if len(seen) < len(path):
            SlowNode(self, parent, path[len(seen) :])

    def resize(self, request, old_depth, new_depth):
        """Tell the policy that it should count a request's path down to another depth."""
        between = request.path[min(old_depth, new_depth) : max(old_depth, new_depth)]
        for node, blocks in Counter(self.node_of[block] for block in reversed(between)).items():
            self.policy.on_resize(node, blocks if new_depth > old_depth else -blocks)
        request.counted = new_depth

    def give_history_of_first_block(self, node):
        """Make the blocks that a resumed request has added to its private node as old as the others, as in one node."""
        first = node.blocks[0]
        for block in node.blocks[1:]:
            self.uses[block] = self.uses[first] - self.pins[first] + self.pins[block]

    def rename_node(self, node, names):
        """Give a request's private node new blocks. They all have the history of its first, as one node's blocks do."""
        first = node.blocks[0]
        for name in names:
            self.uses[name] = self.uses[first] - self.pins[first]
            self.deadline[name] = self.deadline[first]
            self.recency[name] = self.recency.get(first, 0)
            self.node_of[name] = node
        for block, name in zip(node.blocks, names, strict=False):
            if block in self.resident:
                self.resident.remove(block)
                self.resident.add(name)
                self.pins[name] = self.pins.pop(block, 0)
                self.uses[name] += self.pins[name]
        node.blocks = names

    def hang_under(self, parent_block, rest, request):
        """Keep the blocks `rest` private to the request, below a shared block."""
        node = self.node_of[rest[0]]
        node.parent = self.node_of[parent_block]
        names = [parent_block + block[len(parent_block) :] for block in rest]
        self.rename_node(node, names)
        request.path += names

    def merge(self, own, path, request):
        """Move a request's cached private blocks to the same depths of a path."""
        if not own:
            return
        source = self.node_of[own[0]]
        path = path[: len(own[-1])]
        cached = [block for block in path if block in self.resident]
        self.split_after(cached)
        target = self.split_after(path)
        if len(cached) > source.start:
            self.policy.on_resize(source, source.start - len(cached))
        recency = self.recency.get(own[0], 0)
        for block, name in zip(own, path[source.start :], strict=True):
            node = self.node_of[name]
            if not node.size:
                node.admitted = request.index
                node.uses_before = node.uses
                node.tag, node.value, node.stamp = source.tag, source.value, source.stamp
            self.recency[name] = max(self.recency.get(name, 0), recency) if name in self.resident else recency
            self.deadline[name] = max(self.deadline[name], self.deadline[own[0]])
            self.uses[name] += 1
            self.pins[name] += self.pins.pop(block, 0)
            self.resident.remove(block)
            self.resident.add(name)
        # It is ranked again, since it has been used once more.
        target.queue = -1

    def new_request(self, arrival, path, chain_length, expected, hit):
        """Record an arriving request, which holds nothing yet, and return it."""
        labels = {key: self.numbered(key, arrival[key]) for key in ("session", "agent", "kind")}
        previous = self.latest.get(labels["agent"])
        request = SlowRequest(
            **labels,
            blocks=arrival["blocks"],
            input_tokens=arrival["input_tokens"],
            cache=self,
            index=len(self.requests),
            arrival=self.now,
            hint=None if math.isnan(arrival["hint"]) else arrival["hint"],
            previous=previous,
            turn=previous.turn + 1 if previous else 0,
            kept_blocks=expected,
            counted=expected,
            hit_blocks=hit,
            finished=False,
            path=path,
            shared=chain_length,
            held=0,
            slots=0,
        )
        self.latest[labels["agent"]] = request
        self.requests.append(request)
        return request

    def announce(self, request, reused):
        """Tell the policy of an arrival, as if the request held all the blocks that it is expected to keep."""
        self.lengthen(request, request.kept_blocks)
        self.shown = set(request.path[: request.kept_blocks])
        request.shown_blocks = request.kept_blocks
        used_before = [block for block in reused if block in self.last_user]
        for user, span in itertools.groupby(used_before, self.last_user.get):
            depths = [len(block) for block in span]
            self.policy.on_reuse(request, self.requests[user], depths[0] - 1, depths[-1])
        self.last_user.update(dict.fromkeys(reused, request.index))
        self.policy.on_arrival(request)
        self.shown = set()
        request.shown_blocks = request.held

    def numbered(self, kind, label):
        """Return a label's number. Labels of each kind are numbered in the order in which they first come."""
        return self.numbers[kind].setdefault(label, len(self.numbers[kind]))

    def lengthen(self, request, blocks):
        """Add private blocks to the request's path until it is `blocks` long."""
        path = request.path
        while len(path) < blocks:
            above = self.node_of[path[-1]] if path else self.nodes[0]
            path.append((*(path[-1] if path else ()), ("own", request.index)))
            if len(path) > request.shared + 1:
                above.blocks.append(path[-1])
                self.node_of[path[-1]] = above
                continue
            private = SlowNode(self, above, path[-1:])
            if blocks > request.counted:
                private.tag, private.value, private.stamp = above.tag, above.value, above.stamp

    def hold(self, request, blocks, slots):
        """Cache and pin the request's first `blocks` blocks, in `slots` slots."""
        shared = request.path[: min(blocks, request.shared)]
        cached = [block for block in shared if block in self.resident]
        # A node is split at a pin as soon as it has cached blocks below what the pinning request holds.
        others_stop_here = any(
            other is not request and not other.finished and other.path[: other.held] == cached
            for other in self.requests
        )
        if cached and len(cached) < len(shared) and others_stop_here:
            self.split_after(cached)
        if request.held < blocks < request.shared and self.node_of[shared[-1]].depth > blocks:
            self.split_after(shared)
        self.lengthen(request, blocks)
        for block in request.path[request.held : blocks]:
            node = self.node_of[block]
            if not node.size:
                node.admitted = request.index
                node.uses_before = node.uses
            self.resident.add(block)
            self.pins[block] += 1
            self.uses[block] += 1
        if request.counted < len(shared):
            self.count_shared_answer(request, max(len(cached), request.counted), len(shared), blocks)
        self.spare_slots += slots - blocks - (request.slots - request.held)
        request.held = request.shown_blocks = blocks
        request.slots = slots
        assert self.available() >= 0
        self.rank_leaves()

    def count_shared_answer(self, request, old_depth, new_depth, num_held):
        """Tell the policy of the blocks that a request has added to an answer that others share."""
        if old_depth >= new_depth:
            request.counted = new_depth
            return
        above = self.node_of[request.path[max(old_depth - 1, 0)]]
        for block in request.path[old_depth:num_held]:
            node = self.node_of[block]
            node.tag, node.value, node.stamp = above.tag, above.value, above.stamp
        self.resize(request, old_depth, new_depth)

    def split_after(self, path):
        """Return the node that ends with the path's last block, splitting a node if none does."""
        if not path:
            return self.nodes[0]
        lower = self.node_of[path[-1]]
        if lower.blocks[-1] == path[-1]:
            return lower
        cut = len(path) - lower.start
        upper = SlowNode(self, lower.parent, lower.blocks[:cut])
        for note in ("tag", "value", "stamp", "admitted", "uses_before"):
            setattr(upper, note, getattr(lower, note))
        lower.parent = upper
        lower.blocks = lower.blocks[cut:]
        lower.start = len(path)
        self.rank_leaves()
        return upper

    def rank_leaves(self):
        """Rank the leaves that have become evictable, or changed size."""
        parents = {block[:-1] for block in self.resident}
        leaves = {self.node_of[block] for block in self.resident - parents if not self.pins[block]}
        for node in self.nodes:
            if node not in leaves:
                node.queue = -1
        for node in leaves:
            if not node.evictable or node.ranked_size != node.size:
                queue = self.policy.queue(node)
                node.priority = self.policy.priority(node)
                node.queue = queue
                node.ranked_size = node.size

    def trim(self, node, blocks):
        """Evict a leaf's last `blocks` blocks."""
        assert node.evictable
        self.policy.on_evict(node, blocks)
        self.resident -= set(node.blocks[node.size - blocks : node.size])
        self.rank_leaves()

    def expire(self, now):
        """Set the clock, and evict the leaves whose deadline has passed."""
        self.time = now
        while expired := [node for node in self.all_leaves() if self.deadline[node.blocks[0]] < now]:
            node = min(expired, key=lambda node: (self.deadline[node.blocks[0]], node.recency))
            self.trim(node, node.size)

    def make_room(self):
        """Evict down to the capacity, and then for as long as the policy wants."""
        if self.used <= self.capacity:
            return
        while self.used > self.capacity:
            node = self.policy.choose()
            self.trim(node, min(node.size, self.used - self.capacity))
        while self.leaves and self.policy.keep_evicting():
            node = self.policy.choose()
            self.trim(node, node.size)
