"""Lets SGLang import two compiled packages that a text model on a CPU never calls. A .pth file imports this."""

import importlib.abc
import importlib.machinery
import sys

PACKAGES = ("sgl_kernel", "torchvision")


class Anything(type):
    def __getattr__(cls, name):
        return stand_in(name)

    def __call__(cls, *_, **__):
        if cls.__name__ != "_do_native_uint8_resize_on_cpu":  # Asked once, at import.
            raise NotImplementedError(cls.__name__)


def stand_in(name):
    # SGLang has a fallback for scalar_type, which it takes only if the name is missing.
    if name.startswith("__") or name == "scalar_type":
        raise AttributeError(name)
    return Anything(name, (), {})


class Searcher(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in PACKAGES and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = stand_in


sys.meta_path.append(Searcher())
