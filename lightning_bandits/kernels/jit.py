"""Compiling a function, and keeping the result for later runs."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache

from lightning_bandits.io.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba notices a change to a kernel's own file only, so the folder is named after all that it may call.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_FOLDER = (
    Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels") / hashlib.sha256(_SOURCES).hexdigest()[:16]
)

if not _FOLDER.exists():
    logging.getLogger(__name__).info("Compiling kernels for this CPU. Later runs will find it in %s.", _FOLDER.parent)


class _Cache(FunctionCache):
    """A damaged file or a full disk costs a compilation, not the run."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def kernel(function: Function) -> Function:
    """For a function that Python calls."""
    compiled, config = _compile(function), vars(numba.config)
    usual, config["CACHE_DIR"] = config["CACHE_DIR"], str(_FOLDER)
    with suppress(RuntimeError):  # with no folder to write to, each process compiles for itself
        compiled._cache = _Cache(function)
    config["CACHE_DIR"] = usual
    return compiled


def part(function: Function) -> Function:
    """For a function that only kernels call. It may not allocate, and so need not count references to arrays."""
    return _compile(function, no_cpython_wrapper=True, forceinline=True, _nrt=False)


def allocator(function: Function) -> Function:
    """For a function that makes a kernel's scratch arrays."""
    return _compile(function, no_cpython_wrapper=True)


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    # Sums may be reordered, but NaN keeps its meaning: it is how a diverged refit is noticed.
    options |= {"fastmath": {"contract", "reassoc"}, "error_model": "numpy", "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)
