"""Compiling a function, keeping the result for later runs, and sharing its seeds among threads."""

import hashlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numba
import scipy.linalg  # noqa: F401  Kernels call its BLAS, which must be loaded before its threads can be limited.
import torch
from numba.core.caching import FunctionCache
from threadpoolctl import ThreadpoolController

from lightning_bandits.io.files import cache_folder
from lightning_bandits.kernels.round import WORK_PER_THREAD

Function = TypeVar("Function", bound=Callable[..., Any])

_HOME = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels")

_THREADED_BY_BLAS = 2**19


@cache
def _folder(package: Path) -> Path:
    """Numba notices a change to a kernel's own file only, so the folder is named after all that it may call."""
    sources = [path for folder in (package, Path(__file__).parent) for path in sorted(folder.glob("[!_]*.py"))]
    return _HOME / hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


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
    usual, config["CACHE_DIR"] = config["CACHE_DIR"], str(_folder(Path(function.__code__.co_filename).parent))
    with suppress(RuntimeError):  # with no folder to write to, each process compiles for itself
        compiled._cache = _Cache(function)
    config["CACHE_DIR"] = usual
    return compiled


class OverSeeds:
    """For a kernel whose first argument is a range of seeds, as its two ends. Threads can then divide them.

    Every thread runs the same machine code, with one thread of BLAS, so no result depends on how many there are.
    """

    def __init__(self, function: Callable[..., int]) -> None:
        self.compiled = kernel(function, nogil=True)

    def __call__(self, seeds: int, work: int, *arguments: Any) -> int:
        """`work` is about how many multiply-adds a seed takes. PyTorch's number of threads is the most used."""
        threads = min(seeds * work // WORK_PER_THREAD, seeds)
        if threads < 2 and work < _THREADED_BY_BLAS:
            return self.compiled((0, seeds), *arguments)
        threads = max(1, min(threads, torch.get_num_threads()))
        own, *others = pairwise(seeds * share // threads for share in range(threads + 1))
        limited = [(library, count) for library in _blas() if (count := library.get_num_threads()) != 1]
        for library, _ in limited:
            library.set_num_threads(1)
        try:
            shares = [_pool(os.getpid()).submit(self.compiled, share, *arguments) for share in others]
            return self.compiled(own, *arguments) + sum(share.result() for share in shares)
        finally:
            for library, count in limited:
                library.set_num_threads(count)


@cache
def _blas() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Each process has its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count())


def part(function: Function) -> Function:
    """For a function that only kernels call. It may not allocate, and so need not count references to arrays."""
    return _compile(function, no_cpython_wrapper=True, forceinline=True, _nrt=False)


def shared_part(function: Function) -> Function:
    """The same, for one that does enough work to be worth a call, and is then compiled only once."""
    return _compile(function, no_cpython_wrapper=True, _nrt=False)


def routine(function: Function) -> Function:
    """For a function that only kernels call, and that makes arrays."""
    return _compile(function, no_cpython_wrapper=True)


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    # Sums may be reordered, but NaN keeps its meaning: it is how a diverged refit is noticed.
    options |= {"fastmath": {"contract", "reassoc"}, "error_model": "numpy", "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)
