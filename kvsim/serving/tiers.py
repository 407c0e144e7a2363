"""The memory below the GPU's: further caches that hold prompts, from which a replica loads instead of computing."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TierKind:
    """Its results are `NAME_blocks` and `NAME_hit_tokens`; its speed is `--NAME-bandwidth` or `NAME_token_ps`."""

    name: str
    setting: str
    """The field of `Setup` that gives its size."""
    skipped_if_slower: bool = False
    """Whether a load is skipped where computing the same tokens would be faster."""
    shared: bool = False
    """Whether all replicas have one between them. It is reached over the network, while their steps go on."""

    @property
    def words(self) -> str:
        return self.setting.replace("_", " ")


# Nearest first. Each supplies the blocks past those of the tiers before it.
TIERS = (
    TierKind("host", "host_memory"),
    TierKind("disk", "disk", skipped_if_slower=True),
    TierKind("pool", "shared_pool", skipped_if_slower=True, shared=True),
)


@dataclass(frozen=True)
class Tier:
    """One that a set-up has: its size for one replica or for all, and the picoseconds that loading a token takes."""

    kind: TierKind
    blocks: int
    token_ps: int
