"""Import paths and names that a release has offered, and where each is now."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, TypeVar

_ROOT = "lightning_bandits."

MOVED = {
    "agent": "core.agent",
    "class_paths": "config.class_paths",
    "compiled": "kernels",
    "config_files": "config.files",
    "environments.base": "core.contracts",
    "features": "core.features",
    "files": "io.files",
    "history": "core.history",
    "limits": "io.limits",
    "linalg": "core.linalg",
    "losses": "core.losses",
    "metrics": "training.metrics",
    "networks": "core.networks",
    "networks.base": "core.contracts",
    "networks.blocks": "core.networks.blocks",
    "networks.configured": "core.networks.configured",
    "networks.embedding": "core.networks.embedding",
    "networks.layers": "core.networks.layers",
    "networks.mlp": "core.networks.mlp",
    "networks.module": "core.networks.wrapped",
    "networks.module_gradients": "core.networks.layer_gradients",
    "networks.probe": "core.networks.probe",
    "policy": "serving.policy",
    "precision": "core.precision",
    "problem": "core.types",
    "propensities": "core.propensities",
    "randomness": "core.randomness",
    "refit": "core.refit",
    "refit.base": "core.contracts",
    "refit.gradient": "core.refit.gradient",
    "refit.newton": "core.refit.newton",
    "refit.ridge": "core.refit.ridge",
    "reports": "experiments.reports",
    "reports.comparison": "experiments.reports.comparison",
    "reports.curves": "experiments.reports.curves",
    "reports.dashboard": "experiments.reports.dashboard",
    "reports.evaluation": "experiments.reports.evaluation",
    "reports.run_folder": "experiments.reports.run_folder",
    "results": "training.results",
    "settings": "config.settings",
    "state": "core.state",
    "storage": "io.storage",
    "team": "core.team",
    "text": "io.text",
    "types": "core.types",
}
"""An old path gives the very module that is at the new one."""

MERGED = {
    "compiled.agent": {"CompiledAgent": "core.agent:Agent"},
    "compiled.refit": {"CompiledRefit": "core.refit.gradient:GradientRefit"},
    "fast_agent": {"FastAgent": "core.agent:Agent", "is_default_recipe": "kernels:is_default_recipe"},
}
"""Modules that are gone, with what now does the work of each of their names."""


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED | MERGED else None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(_ROOT)
        if old in MOVED:
            sys.modules[module.__name__] = import_module(_ROOT + MOVED[old])
        for name, home in MERGED.get(old, {}).items():
            setattr(module, name, resolve_name(_ROOT + home))


def install() -> None:
    # First, or a moved package's files would be found through its new folder and run a second time.
    sys.meta_path.insert(0, _Finder())


Kind = TypeVar("Kind", bound=type)


def formerly(**names: str) -> Callable[[Kind], Kind]:
    """Let a class's renamed attributes and constructor arguments answer to their old names too: old="new"."""

    def alias(new: str) -> property:
        return property(lambda self: getattr(self, new), lambda self, value: setattr(self, new, value))

    def decorate(kind: Any) -> Any:
        for old, new in names.items():
            setattr(kind, old, alias(new))
        construct = kind.__init__

        @wraps(construct)
        def translated(self: Any, *arguments: Any, **keywords: Any) -> None:
            construct(self, *arguments, **{names.get(name, name): value for name, value in keywords.items()})

        kind.__init__ = translated
        return kind

    return decorate
