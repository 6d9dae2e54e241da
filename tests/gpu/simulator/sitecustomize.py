"""Give the simulated GPU to every Python process that has this folder on its path.

Nothing is imported before the process itself imports torch, so processes that avoid it still do.
"""

import importlib
import importlib.abc
import os
import sys

import simulated_gpu  # noqa: F401 (now, since a worker of pytest-xdist replaces `sys.path`)

os.environ["TRITON_INTERPRET"] = "1"

PATCHES = {
    "torch": "register",
    "outsize.devices.choice": "stand_in_for_cuda",
    "outsize.devices.transfers": "stand_in_for_pinning",
    "triton": "stand_in_for_the_driver",
    "triton.runtime.interpreter": "share_memory_with_interpreter",
}


class AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in PATCHES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_patch(module):
                run(module)
                getattr(importlib.import_module("simulated_gpu.patches"), PATCHES[name])(module)

            spec.loader.exec_module = run_and_patch
        return spec


sys.meta_path.insert(0, AfterImport())
