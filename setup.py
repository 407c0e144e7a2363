"""Builds the Cython extensions. Everything else is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# Last on the command line, so that they can override the optimisation.
own_flags = os.environ.get("CXXFLAGS", "").split()
flags = [] if os.name == "nt" else ["-O3", "-g0", "-std=c++17", *own_flags]
# Cython's own helpers, which are most of a small module, are built and imported once.
SHARED = "kvsim._cython"
extensions = [Extension(SHARED, [], extra_compile_args=[flag for flag in flags if "c++" not in flag])] + [
    Extension(".".join(path.with_suffix("").parts), [str(path)], language="c++", extra_compile_args=flags)
    for path in sorted(Path("kvsim").rglob("*.pyx"))
]
directives = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
    "auto_pickle": False,
}

setup(
    ext_modules=cythonize(
        extensions, compiler_directives=directives, build_dir="build", shared_utility_qualified_name=SHARED
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
