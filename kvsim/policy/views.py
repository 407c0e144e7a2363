"""What a policy can see: leaves, requests and the cache. docs/policies.md is the reference.

A view holds no copy: each attribute is read from the cache when it is used.
Times are in seconds, and sizes are in blocks unless the name says tokens.
"""

from typing import cast

from kvsim.policy._gateway import OptionalFloat, Question, View, ViewAttribute, ViewMethod


class Request(View):
    """A request that has arrived."""

    __slots__ = ()

    index = ViewAttribute(Question.INDEX, int)
    arrival = ViewAttribute(Question.ARRIVAL, float)
    session = ViewAttribute(Question.SESSION, int)
    agent = ViewAttribute(Question.AGENT, int)
    turn = ViewAttribute(Question.TURN, int)
    kind = ViewAttribute(Question.KIND, int)
    input_tokens = ViewAttribute(Question.INPUT_TOKENS, int)
    blocks = ViewAttribute(Question.BLOCKS, int)
    kept_blocks = ViewAttribute(Question.KEPT_BLOCKS, int)
    hit_blocks = ViewAttribute(Question.HIT_BLOCKS, int)
    finished = ViewAttribute(Question.FINISHED, bool)
    hint = cast("ViewAttribute[float | None]", ViewAttribute(Question.HINT, OptionalFloat))
    column = cast("ViewMethod[float | None]", ViewMethod(Question.COLUMN, OptionalFloat))
    # These are hidden from an online policy until the request has finished.
    end = ViewAttribute(Question.END, float)
    duration = ViewAttribute(Question.DURATION, float)
    output_tokens = ViewAttribute(Question.OUTPUT_TOKENS, int)
    stop = ViewAttribute(Question.STOP, int)
    tool = ViewAttribute(Question.TOOL, int)

    previous: "ViewAttribute[Request]"
    leaf: "ViewAttribute[Leaf]"

    def __repr__(self) -> str:
        return f"<Request {self.index}>"


class Leaf(View):
    """A node of the radix tree: consecutive blocks that requests have always used together.

    It is evictable while no running request pins it and no block below it is cached.
    """

    __slots__ = ()

    id = ViewAttribute(Question.ID, int)
    start = ViewAttribute(Question.START, int)
    depth = ViewAttribute(Question.DEPTH, int)
    size = ViewAttribute(Question.SIZE, int)
    cost = ViewAttribute(Question.COST, float)
    is_checkpoint = ViewAttribute(Question.IS_CHECKPOINT, bool)
    evictable = ViewAttribute(Question.EVICTABLE, bool)
    queue = ViewAttribute(Question.IN_QUEUE, int)
    admitted = ViewAttribute(Question.ADMITTED, int)
    # These are up to date only while the node is evictable: it learns of some uses when its children leave.
    hits = ViewAttribute(Question.HITS, int)
    uses = ViewAttribute(Question.USES, int)
    recency = ViewAttribute(Question.RECENCY, int)
    last_used = ViewAttribute(Question.LAST_USED, float)
    idle = ViewAttribute(Question.IDLE, float)
    last = ViewAttribute(Question.LAST_REQUEST, Request)
    session = ViewAttribute(Question.LAST_SESSION, int)
    agent = ViewAttribute(Question.LAST_AGENT, int)
    turn = ViewAttribute(Question.LAST_TURN, int)
    stop = ViewAttribute(Question.LAST_STOP, int)
    # The policy's own notes. They start at 0, outlast eviction, and are copied when the node is split.
    tag = ViewAttribute(Question.TAG, int, setter=Question.SET_TAG)
    value = ViewAttribute(Question.VALUE, float, setter=Question.SET_VALUE)
    stamp = ViewAttribute(Question.STAMP, float, setter=Question.SET_STAMP)
    # In an engine: how many requests wait ahead of the first that needs this node (infinity if none needs it),
    # and how many of its blocks some waiting request needs.
    needed_after = ViewAttribute(Question.NEEDED_AFTER, float)
    needed_blocks = ViewAttribute(Question.NEEDED_BLOCKS, int)
    # Only an offline policy may read these.
    next_use = ViewAttribute(Question.NEXT_USE, float)
    next_use_time = ViewAttribute(Question.NEXT_USE_TIME, float)

    parent: "ViewAttribute[Leaf]"

    place = ViewMethod(Question.PLACE, bool, arity=2)

    def __repr__(self) -> str:
        return f"<Leaf {self.id}: blocks {self.start} to {self.depth}>"


# These attributes return a class that was not yet defined where they are declared above.
for _owner, _name, _field in (
    (Request, "previous", ViewAttribute(Question.PREVIOUS, Request)),
    (Request, "leaf", ViewAttribute(Question.NODE, Leaf)),
    (Leaf, "parent", ViewAttribute(Question.PARENT, Leaf)),
):
    setattr(_owner, _name, _field)


class CacheView(View):
    """The cache as a whole: a policy's `self.cache`."""

    __slots__ = ()

    now = ViewAttribute(Question.NOW, float)
    capacity = ViewAttribute(Question.CAPACITY, float)
    used = ViewAttribute(Question.USED, int)
    block_size = ViewAttribute(Question.BLOCK_SIZE, int)
    checkpoint_blocks = ViewAttribute(Question.CHECKPOINT_BLOCKS, int)
    tier = ViewAttribute(Question.TIER, int)
    leaves = ViewAttribute(Question.LEAVES, int)
    waiting = ViewAttribute(Question.WAITING, int)
    last_wait = ViewAttribute(Question.LAST_WAIT, float)

    random = ViewMethod(Question.RANDOM, float, arity=0)
    count = ViewMethod(Question.COUNT, int)
    first = ViewMethod(Question.FIRST, Leaf)
    last = ViewMethod(Question.LAST, Leaf)
    sample = ViewMethod(Question.SAMPLE, Leaf)
    leaf = ViewMethod(Question.FIND_LEAF, Leaf)
    request = ViewMethod(Question.FIND_REQUEST, Request)
    _nth = ViewMethod(Question.NTH_LEAF, Leaf)

    def all_leaves(self) -> list[Leaf]:
        """Return every evictable leaf, in no particular order."""
        return [self._nth(number) for number in range(self.leaves)]
