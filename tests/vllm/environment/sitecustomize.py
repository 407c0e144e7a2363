"""Lets vLLM's environment use the checkout's kvsim, which `make setup` has built, and pytest.

Python imports this at start-up when its folder is on PYTHONPATH. Where both environments have a library, vLLM's own is
used.
"""

import site
import sysconfig
from pathlib import Path

_KVSIM_ENVIRONMENT = Path(__file__).parents[3] / ".venv"
site.addsitedir(sysconfig.get_path("purelib", vars={"base": str(_KVSIM_ENVIRONMENT)}))
