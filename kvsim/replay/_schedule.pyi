from numpy import ndarray

from kvsim.trace.chains import Chains

def fit_requests(
    chains: Chains, release_order: ndarray, released_before: ndarray, capacity: int, checkpoint_slots: int
) -> tuple[ndarray, ndarray, ndarray]: ...
def count_releases(arrival: ndarray, end: ndarray, release_order: ndarray) -> ndarray: ...
def growth_order(
    parent: ndarray, depth: ndarray, chain_end: ndarray, kept_end: ndarray
) -> tuple[ndarray, ndarray, ndarray, ndarray]: ...
