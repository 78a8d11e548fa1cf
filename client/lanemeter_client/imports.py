"""Runs each patch and adapter when its library is imported, so a process pays for what it uses.

Every Python under `lanemeter run` loads this module as it starts, so its imports must be cheap.
"""

from __future__ import annotations

import importlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# Once the module on the left has been imported, it is passed to the function on the right, which is
# named relative to this package.
PATCHES = {
    "threading": "scope.follow_threads",
    "concurrent.futures.thread": "scope.follow_thread_pools",
    "concurrent.futures.process": "scope.follow_process_pools",
    "multiprocessing.pool": "scope.follow_multiprocessing_pools",
    "socket": "transports.sockets.patch_socket",
    "ssl": "transports.sockets.patch_ssl",
    "uvloop": "transports.sockets.patch_uvloop",
    "http.client": "transports.http_client.patch",
    "urllib3": "transports.urllib3.patch",
    "httpx": "transports.httpx.patch",
    "httpx2": "transports.httpx.patch",
    "httpcore": "transports.httpx.patch_pools",
    "httpcore2": "transports.httpx.patch_pools",
    "aiohttp": "transports.aiohttp.patch",
    "inspect_ai": "adapters.inspect_ai.adapt",
    "tau2.runner.batch": "adapters.tau2.adapt_runner",
    "tau2.utils.llm_utils": "adapters.tau2.adapt_calls",
    "deepeval.metrics.base_metric": "adapters.deepeval.adapt_metrics",
    "deepeval.evaluate.execute.e2e": "adapters.deepeval.adapt_evaluation",
    "deepeval.simulator.conversation_simulator": "adapters.deepeval.adapt_simulator",
    "kiln_ai.adapters.model_adapters.base_adapter": "adapters.kiln.adapt_task",
    "kiln_ai.adapters.eval.g_eval": "adapters.kiln.adapt_g_eval",
    "kiln_ai.adapters.eval.v2_eval_llm_judge": "adapters.kiln.adapt_llm_judge",
    "kiln_ai.adapters.eval.eval_runner": "adapters.kiln.adapt_runner",
    "kiln_ai.synthetic_user.driver": "adapters.kiln.adapt_synthetic_user",
    "lm_eval.evaluator": "adapters.lm_eval.adapt_evaluator",
    "lm_eval.models.api_models": "adapters.lm_eval.adapt_api_models",
    "pytest": "adapters.pytest.adapt",
}


def install() -> None:
    """Make HTTP libraries send the case, lane and tags to LANEMETER_URL, and turn on the adapters.

    `lanemeter run` calls this itself. A second call does nothing.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    imported = [name for name in PATCHES if name in sys.modules]
    sys.meta_path.insert(0, _Finder())
    for name in imported:
        _run_patch(name, sys.modules[name])


def _run_patch(name: str, module: ModuleType) -> None:
    from lanemeter_client.patching import adapting  # a process that needs no patch never loads it

    with adapting(name.partition(".")[0]):
        file, _, function = PATCHES[name].rpartition(".")
        patch = getattr(importlib.import_module(f"lanemeter_client.{file}"), function)
        patch(module)


class _Finder:
    """Lets the other finders locate a module in PATCHES, and then wraps its loader."""

    def __init__(self) -> None:
        self._finding: set[str] = set()  # guards against a similar finder that calls this one back

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self._stay_ahead_of_pytest()
        if name not in PATCHES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            others = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            answers = (finder.find_spec(name, path, target) for finder in others)
            spec = next(filter(None, answers), None)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, spec.loader)  # type: ignore[assignment]
        return spec

    def _stay_ahead_of_pytest(self) -> None:
        """Move ahead of pytest's finder, which loads any package with a plugin, such as DeepEval.

        No other finder is overtaken, because whoever put one first may remove it by its position.
        """
        if type(sys.meta_path[0]).__name__ == "AssertionRewritingHook":
            sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]


class _Loader:
    """Stands in for a module's loader until the module runs, so that the module never sees it."""

    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec = spec
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = self._loader
        module.__loader__ = self._loader
        self._loader.exec_module(module)
        _run_patch(self._spec.name, module)
