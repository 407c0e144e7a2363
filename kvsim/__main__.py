from kvsim.cli import main

main(prog_name="kvsim")
