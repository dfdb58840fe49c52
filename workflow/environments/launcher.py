"""`python launcher.py MODULE [ARGUMENTS]` runs a module of `workflow` on an interpreter that does not have zoofuse.

The directory that holds `workflow` stays off `sys.path`: it may be a site-packages of another Python version.
"""

import runpy
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

if __name__ == "__main__":
    spec = PathFinder.find_spec("workflow", [str(Path(__file__).parents[2])])
    assert spec and spec.loader
    sys.modules["workflow"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["workflow"])
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
