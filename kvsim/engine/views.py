"""What a policy can see: leaves, requests and the cache. docs/policies.md is the reference.

Views are live and hold no copy. Times are seconds, and sizes are blocks unless the name says tokens.
"""

from kvsim.engine._window import Ask, Field, Query, View


class Request(View):
    """A request that has arrived."""

    __slots__ = ()

    index = Field(Ask.INDEX, int)
    arrival = Field(Ask.ARRIVAL, float)
    session = Field(Ask.SESSION, int)
    agent = Field(Ask.AGENT, int)
    turn = Field(Ask.TURN, int)
    kind = Field(Ask.KIND, int)
    input_tokens = Field(Ask.INPUT_TOKENS, int)
    blocks = Field(Ask.BLOCKS, int)
    kept_blocks = Field(Ask.KEPT_BLOCKS, int)
    hit_blocks = Field(Ask.HIT_BLOCKS, int)
    finished = Field(Ask.FINISHED, bool)
    # Hidden until it has finished.
    end = Field(Ask.END, float)
    duration = Field(Ask.DURATION, float)
    output_tokens = Field(Ask.OUTPUT_TOKENS, int)
    stop = Field(Ask.STOP, int)

    previous: "Field[Request]"
    leaf: "Field[Leaf]"

    def __repr__(self) -> str:
        return f"<Request {self.index}>"


class Leaf(View):
    """A run of blocks that have always travelled together. It is evictable while nothing needs it."""

    __slots__ = ()

    id = Field(Ask.ID, int)
    start = Field(Ask.START, int)
    depth = Field(Ask.DEPTH, int)
    size = Field(Ask.SIZE, int)
    cost = Field(Ask.COST, float)
    evictable = Field(Ask.EVICTABLE, bool)
    queue = Field(Ask.IN_QUEUE, int)
    admitted = Field(Ask.ADMITTED, int)
    # Complete only while it is evictable.
    hits = Field(Ask.HITS, int)
    uses = Field(Ask.USES, int)
    recency = Field(Ask.RECENCY, int)
    last_used = Field(Ask.LAST_USED, float)
    idle = Field(Ask.IDLE, float)
    last = Field(Ask.LAST_REQUEST, Request)
    session = Field(Ask.LAST_SESSION, int)
    agent = Field(Ask.LAST_AGENT, int)
    turn = Field(Ask.LAST_TURN, int)
    stop = Field(Ask.LAST_STOP, int)
    # The policy's own notes. They start at 0, outlast eviction, and are copied when the run is split.
    tag = Field(Ask.TAG, int, Ask.SET_TAG)
    value = Field(Ask.VALUE, float, Ask.SET_VALUE)
    stamp = Field(Ask.STAMP, float, Ask.SET_STAMP)
    # For offline policies.
    next_use = Field(Ask.NEXT_USE, float)
    next_use_time = Field(Ask.NEXT_USE_TIME, float)

    parent: "Field[Leaf]"

    place = Query(Ask.PLACE, bool, 2)

    def __repr__(self) -> str:
        return f"<Leaf {self.id}: blocks {self.start} to {self.depth}>"


# These name classes that did not exist yet in the bodies above.
for _owner, _name, _field in (
    (Request, "previous", Field(Ask.PREVIOUS, Request)),
    (Request, "leaf", Field(Ask.RUN, Leaf)),
    (Leaf, "parent", Field(Ask.PARENT, Leaf)),
):
    setattr(_owner, _name, _field)


class CacheView(View):
    """The cache as a whole: a policy's `self.cache`."""

    __slots__ = ()

    now = Field(Ask.NOW, float)
    capacity = Field(Ask.CAPACITY, float)
    used = Field(Ask.USED, int)
    block_size = Field(Ask.BLOCK_SIZE, int)
    leaves = Field(Ask.LEAVES, int)

    random = Query(Ask.RANDOM, float, 0)
    count = Query(Ask.COUNT, int)
    first = Query(Ask.FIRST, Leaf)
    last = Query(Ask.LAST, Leaf)
    sample = Query(Ask.SAMPLE, Leaf)
    leaf = Query(Ask.FIND_LEAF, Leaf)
    request = Query(Ask.FIND_REQUEST, Request)
