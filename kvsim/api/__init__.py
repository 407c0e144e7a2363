"""The work behind each command, and the public Python functions.

A command is wired once, in three steps:

1. `arguments.py` declares its options. The command line's flags and the Python keywords both come from there.
2. The module of its name has an `answer_*` function, which does the work and returns an `Answer`.
3. The public function in that module wraps the answer for Python, and the module of the same name in `cli/` prints it.

The command line imports these modules, so pandas and matplotlib are imported only where they are used.
"""
