"""Works out a trace's block size from its lengths, checks it, and makes blocks coarser."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kvsim.errors import TraceError
from kvsim.trace.chains import Chains, Nodes
from kvsim.trace.trace import Trace

_POWERS_OF_TWO = [2**power for power in range(17)]
_MAX_SIZES_SHOWN = 4


class MixedBlockSizes(TraceError):
    """No one block size fits all the rows that were read together."""


def settle_block_size(
    tokens: np.ndarray,
    blocks: np.ndarray,
    declared: int | None,
    usual: int | None,
    asked: int | None,
    place_of: Callable[[int], str],
) -> tuple[int, str]:
    """Return the block size that a trace's ids were made with, and a caveat if another would fit as well.

    `tokens` and `blocks` are each request's length and number of ids. `declared` is the size that the file states,
    `usual` that of its format, and `asked` the user's `--block-size`. `place_of` names a request's file and line.
    """

    def misfits(size: int) -> np.ndarray:
        """Return, by request, whether its ids and tokens disagree at this size. No ids at all fit any size."""
        wrong_if_rounded_up = (blocks > 0) & (blocks != -(-tokens // size))
        wrong_if_rounded_down = (blocks > 0) & (blocks != tokens // size)
        if declared or size == asked:
            return wrong_if_rounded_up & wrong_if_rounded_down
        # A size that is only a guess must fit one convention: all partly filled blocks have an id, or none has.
        return min(wrong_if_rounded_up, wrong_if_rounded_down, key=np.count_nonzero)

    def misfit_error(size: int, advice: str) -> TraceError:
        request = int(np.argmax(misfits(size)))
        return MixedBlockSizes(
            f"{place_of(request)}: {blocks[request]:,} ids do not fit {tokens[request]:,} tokens "
            f"at a block size of {size}. {advice}"
        )

    if declared:
        if misfits(declared).any():
            raise misfit_error(declared, "The lengths, the ids or the stated block size are wrong")
        return declared, ""
    if asked and not misfits(asked).any():
        return asked, ""

    # Try the powers of two, and the sizes near to what the longest prompt suggests.
    longest = int(np.argmax(blocks))
    estimate = round(tokens[longest] / max(blocks[longest], 1))
    candidates = [*_POWERS_OF_TWO, *(size for size in range(estimate - 2, estimate + 3) if size > 0)]
    misfit_counts = {size: np.count_nonzero(misfits(size)) for size in candidates}
    fitting = [size for size, count in misfit_counts.items() if count == 0]
    if not fitting:
        likeliest = min(misfit_counts, key=lambda size: (misfit_counts[size], size != usual))
        raise misfit_error(likeliest, "No one size fits every row: this row is wrong, or this is a mix of block sizes")
    likely = [size for size in fitting if size in _POWERS_OF_TWO] or fitting
    if len(likely) == 1:
        return likely[0], ""
    sizes = ", ".join(map(str, likely[:_MAX_SIZES_SHOWN]))
    if len(likely) > _MAX_SIZES_SHOWN:
        sizes += " and more"
    if usual and usual in likely:
        return (usual, f"The block size is taken as {usual}, but the lengths fit {sizes}: --block-size settles it.")
    raise TraceError(
        f"{place_of(longest)}: the block size is ambiguous, as the lengths and id counts fit {sizes}. "
        "Give it with --block-size"
    )


def coarsen(trace: Trace, block_size: int | None) -> Trace:
    """Return the same prompts in larger blocks. Two prompts share a block only if they share all of it."""
    if block_size is None or block_size == trace.block_size:
        return trace
    factor, remainder = divmod(block_size, trace.block_size)
    if remainder:
        raise TraceError(
            f"{trace.origin.name}: its ids stand for blocks of {trace.block_size} tokens, so --block-size "
            f"must be a multiple of that, not {block_size}"
        )
    chains, partial = _joined_chains(trace, factor)
    note = f"Blocks of {trace.block_size} tokens are joined into blocks of {block_size}."
    origin = replace(trace.origin, notes=[*trace.origin.notes, note])
    return replace(trace, chains=chains, partial=partial, block_size=block_size, origin=origin)


def _joined_chains(trace: Trace, factor: int) -> tuple[Chains, np.ndarray]:
    """Return the chains with every `factor` blocks joined into one, and whether each ends in a partly filled block."""
    count = len(trace)
    full_blocks = trace.whole_chains.length // factor

    # Make a node at the last boundary of a large block above each chain's end, and above each fork.
    full_prefixes = trace.chains.cut(full_blocks * factor)
    forks = replace(trace.chains, lane=trace.chains.lane_parent, length=trace.chains.lane_start)
    fork_prefixes = forks.cut(forks.length // factor * factor)
    nodes = trace.chains.followed_by(full_prefixes).followed_by(fork_prefixes).nodes()
    end_node = nodes.of_chain[:count]
    full_end_node = nodes.of_chain[count : 2 * count]
    # Then skip all the nodes that are not on such a boundary.
    parent = nodes.nearest(nodes.depth % factor == 0)[np.maximum(nodes.parent, 0)]

    # A trace that gives partly filled blocks an id still does: each distinct end gets a new leaf.
    partial = (trace.chains.length > full_blocks * factor) & trace.partial.any()
    _, first_with_leaf, leaf = np.unique(end_node[partial], return_index=True, return_inverse=True)
    of_chain = full_end_node.copy()
    of_chain[partial] = len(parent) + leaf
    joined = Nodes(
        parent=np.concatenate([parent, full_end_node[partial][first_with_leaf]]).astype(np.int32),
        depth=np.concatenate([nodes.depth // factor, full_blocks[partial][first_with_leaf] + 1]).astype(np.int32),
        of_chain=of_chain,
    )
    return joined.chains(), partial
