"""Makes vllm-router ask for the job's API key, and SGLang's decode send it.

Python imports this file as `sitecustomize` when it starts.
"""

import importlib.machinery
import importlib.util
import os
import sys

KEY = os.environ.get("SLURM_BENCH_API_KEY", "")


def guard_vllm_router(module):
    """The wheel's command has no flag for the check of incoming keys, and only the Rust binary reads this variable."""
    urls, router = os.environ.get("API_KEY_VALIDATION_URLS"), getattr(module, "_Router", None)
    if urls and "api_key_validation_urls" in (getattr(router, "__text_signature__", None) or ""):
        module._Router = lambda **settings: router(**{**settings, "api_key_validation_urls": urls.split(",")})


def authorize_sglang_recompute(module):
    """SGLang's decode asks prefill to recompute some retracted requests, and would send no key with them."""
    manager = getattr(module, "CommonKVManager", None)
    get_session = getattr(manager, "_get_prefill_recompute_session", None)

    def with_key(self):
        session = get_session(self)
        session.headers.setdefault("Authorization", "Bearer " + KEY)
        return session

    if get_session:
        manager._get_prefill_recompute_session = with_key


PATCHES = {"vllm_router.router": guard_vllm_router, "sglang.srt.disaggregation.common.conn": authorize_sglang_recompute}


class Patcher:
    """Applies a patch once the program itself has imported the module."""

    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


def run_the_hidden_sitecustomize():
    """This file hides the one that the environment or the recipe may have."""
    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


sys.meta_path.insert(0, Patcher())
run_the_hidden_sitecustomize()
