from kvsim.cli import start

start()
