"""How numerical code runs: compiled and cached, and on one BLAS thread."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numba
import numpy as np
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the controller lists the libraries)
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

#: For the reducer's own loops, which run while no task does.
CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 8)
# Reordered sums let loops vectorize. The flags that assume away NaN and infinity stay off.
_FAST_MATH = {"reassoc", "contract"}

# glibc keeps twice the largest block that it has seen freed. With less, each batch's arrays go back to the system
# and are faulted in again, which costs a quarter of a read.
np.empty(31 << 20, np.uint8)


def cached(compiler: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # numba found no folder that it can write to
        return compiler(cache=False)(function)


def kernel(function: Function) -> Function:
    """Compile without the GIL. The cache misses edits in other files, so a kernel calls only its file's kernels."""
    return cached(functools.partial(numba.njit, nogil=True, fastmath=_FAST_MATH, error_model="numpy"), function)


def in_threads(action: Callable[[int], Result], threads: int) -> list[Result]:
    if threads == 1:
        return [action(0)]
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(np.errstate(all="ignore")(action), range(1, threads))
        return [action(0), *others]


def mapped(function: Callable[[Any], Result], items: Sequence[Any], threads: int) -> Iterator[Result]:
    """In order, with no more results in memory than there are threads."""
    for start in range(0, len(items), threads):
        calls = [functools.partial(function, item) for item in items[start : start + threads]]
        yield from in_threads(lambda share: calls[share](), len(calls))  # noqa: B023


class _BlasLimit:
    """The limit is process-wide, so the first thread in sets it and the last one out restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limit: Any = None

    @functools.cached_property
    def controller(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._limit = self.controller.limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._limit.restore_original_limits()


_blas_limit = _BlasLimit()


@contextmanager
def numerics() -> Iterator[None]:
    """One BLAS thread, so that tasks do not fight for cores and sums do not depend on the machine's size.

    Floating-point warnings are off: results are checked for being finite where that matters.
    """
    with _blas_limit, np.errstate(all="ignore"):
        yield


def on_cores(cores: int) -> AbstractContextManager[Any]:
    """For one long call to LAPACK, while no task runs."""
    return _blas_limit.controller.limit(limits=cores, user_api="blas")
