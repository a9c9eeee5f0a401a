"""A script that does `python -m selfright.MODULE` in an environment where Selfright is not installed.

Only our own package becomes importable. Putting our site-packages on the path would shadow that
environment's libraries.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

if __name__ == "__main__":
    spec = ModuleSpec("selfright", None, is_package=True)
    spec.submodule_search_locations = [str(Path(__file__).parents[2])]
    sys.modules[spec.name] = module_from_spec(spec)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
