"""kvsim's version. It has a module of its own so that any layer can import it."""

__version__ = "0.4.0"
