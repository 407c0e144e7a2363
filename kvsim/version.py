"""Apart from `kvsim` itself, which stands above every layer."""

__version__ = "0.4.0"
