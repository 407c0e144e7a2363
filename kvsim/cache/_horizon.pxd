# Lets a cache that runs for ever forget its distant past, so that its memory stays bounded.
#
# A request is *remembered* if it is running, or if its release was not before the horizon. The cache keeps:
# - the nodes on a remembered request's path. The others lose their blocks, and their numbers go to new nodes.
# - the records of the remembered requests and of their agents' previous ones, and of all that arrived after those.
# - the sessions and agents whose latest request is remembered. Any other is new if it comes back.

from libc.stdint cimport int32_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Chain


# Forget the releases before this one. The driver may then pass only remembered requests to the cache. The cache must
# have logged its departures from the start, and cannot be a hybrid model's.
cdef int forget_before(Cache cache, int32_t first_release) except -1

# Return chains on the driver's lanes that cover all that the cache knows. The driver may give any other block's place
# on its lanes to a new block.
cdef vector[Chain] remembered_chains(Cache cache) except *
