"""What an eviction policy is and what it can see, and how a user's policy, router or admission rule is loaded.

Start with `contract.py` and `views.py`. `loader.py` finds a policy, `compiler.py` compiles it with numba, and
`caches.py` connects it to a cache.
"""
