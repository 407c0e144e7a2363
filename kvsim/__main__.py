"""Lets `python -m kvsim` stand for the `kvsim` command."""

from kvsim.cli import start

start()
