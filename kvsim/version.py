"""Which kvsim is running. This has a module of its own so that any layer can import it."""

import time

__version__ = "0.4.0"
# A code file that changed after this moment may differ from the code that is running.
IMPORTED_AT = time.time()
