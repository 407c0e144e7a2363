"""The caches below the GPU's. They hold prompts, which a replica can load from them instead of computing again."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TierKind:
    """A kind of cache below the GPU's, such as host memory."""

    name: str
    """Names the columns `NAME_blocks` and `NAME_hit_tokens`, and the speeds `--NAME-bandwidth` and `NAME_token_ps`."""
    setting: str
    """The field of `Setup` that gives the tier's size."""
    skipped_if_slower: bool = False
    """Whether a load is skipped where computing the same tokens would be faster."""
    shared: bool = False
    """Whether one such cache serves all the replicas. They load from it over the network, while their steps go on."""

    @property
    def policy_setting(self) -> str:
        """The field of `Setup` that gives the tier an eviction policy of its own."""
        return f"{self.name}_policy"

    @property
    def size_flag(self) -> str:
        """The command line's name for the tier's size, such as "--host-memory"."""
        return f"--{self.setting.replace('_', '-')}"

    @property
    def words(self) -> str:
        """The tier's name as it is written in a sentence, such as "host memory"."""
        return self.setting.replace("_", " ")


# The nearest to the GPU comes first. Each tier supplies the part of a prompt that follows what nearer tiers hold.
TIERS = (
    TierKind(name="host", setting="host_memory"),
    TierKind(name="disk", setting="disk", skipped_if_slower=True),
    TierKind(name="pool", setting="shared_pool", skipped_if_slower=True, shared=True),
)
# What a user may give as a `tier`.
CACHE_NAMES = ("gpu", *(kind.name for kind in TIERS))


@dataclass(frozen=True)
class Tier:
    """A tier that one simulation has, with its size and speed."""

    kind: TierKind
    blocks: int
    """The size for each replica, or the total size if the tier is shared."""
    token_ps: int
    """The picoseconds that it takes to load one token."""
    writes_back: bool = False
    """Whether a block is written when the GPU evicts it, and not as soon as it has been computed."""
