"""Compiling a function, keeping the result for later runs, and sharing its seeds among threads."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numba
import scipy.linalg  # noqa: F401  Kernels call its BLAS, which must be loaded before its threads can be limited.
import torch
from numba.core.caching import FunctionCache
from threadpoolctl import ThreadpoolController

from lightning_bandits.io.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba notices a change to a kernel's own file only, so the folder is named after all that it may call.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_HOME = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels")
_FOLDER = _HOME / hashlib.sha256(_SOURCES).hexdigest()[:16]

_WORK_PER_THREAD = 400_000  # multiply-adds; with less, waking a thread costs more than it saves
_THREADED_BY_BLAS = 2**18
_PROCESS = os.getpid()  # OpenMP's threads do not survive a fork


@cache
def _announce() -> None:
    logging.getLogger(__name__).warning("Compiling kernels for this CPU. Later runs will find them in %s.", _HOME)


class _Cache(FunctionCache):
    """A damaged file or a full disk costs a compilation, not the run."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        found = None
        try:
            found = super().load_overload(sig, target_context)
        except Exception:  # unpickling can raise anything
            with suppress(OSError):
                self.flush()
        if found is None:
            _announce()
        return found

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def kernel(function: Function, **options: Any) -> Function:
    """For a function that Python calls."""
    compiled, config = _compile(function, **options), vars(numba.config)
    usual, config["CACHE_DIR"] = config["CACHE_DIR"], str(_FOLDER)
    with suppress(RuntimeError):  # with no folder to write to, each process compiles for itself
        compiled._cache = _Cache(function)
    config["CACHE_DIR"] = usual
    return compiled


class OverSeeds:
    """For a kernel that is a `prange` over seeds, whose body is one `routine`.

    A seed's arithmetic is that routine's on one thread, so no result depends on how many there are.
    """

    def __init__(self, function: Any) -> None:
        twin = FunctionType(function.__code__, function.__globals__)
        twin.__qualname__ = f"{function.__qualname__}_on_threads"  # the cache knows a function by its name
        self.alone, self.on_threads = kernel(function), kernel(twin, parallel={"prange": True})

    def __call__(self, seeds: int, work: int, *arguments: Any) -> Any:
        """`work` is about how many multiply-adds a seed takes. PyTorch's number of threads is the most used."""
        threads = min(seeds * work // _WORK_PER_THREAD, seeds, torch.get_num_threads())
        if threads < 2 and work < _THREADED_BY_BLAS:
            return self.alone(seeds, *arguments)
        blas = _blas()
        usual = [library.get_num_threads() for library in blas]
        try:
            for library, count in zip(blas, usual, strict=True):
                if count != 1:
                    library.set_num_threads(1)
            if threads < 2 or os.getpid() != _PROCESS:
                return self.alone(seeds, *arguments)
            _use_threads(threads)
            return self.on_threads(seeds, *arguments)
        finally:
            for library, count in zip(blas, usual, strict=True):
                if count != 1:
                    library.set_num_threads(count)


@cache
def _blas() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _use_threads(count: int) -> None:
    numba.set_num_threads(min(count, vars(numba.config)["NUMBA_NUM_THREADS"]))


def part(function: Function) -> Function:
    """For a function that only kernels call. It may not allocate, and so need not count references to arrays."""
    return _compile(function, no_cpython_wrapper=True, forceinline=True, _nrt=False)


def routine(function: Function) -> Function:
    """For a function that only kernels call, and that makes arrays."""
    return _compile(function, no_cpython_wrapper=True)


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    # Sums may be reordered, but NaN keeps its meaning: it is how a diverged refit is noticed.
    options |= {"fastmath": {"contract", "reassoc"}, "error_model": "numpy", "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)
