"""exp, log and log1p of long arrays. Without AVX-512, numpy takes them one value at a time, at four times the cost."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload

from passglm_workers.runtime import Array, cached

_WORTH_A_KERNEL = 2_048
# The first part has so few digits that its multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this rounds to a whole number, which is then in the sum's last bits.
_ROUNDER = 1.5 * 2.0**52
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(21, 0, -2))
_ROOT_OF_HALF = int(np.float64(0.5**0.5).view(np.int64))

# These steps cancel on purpose, so they may not be reordered as other kernels' are.
_in_order = functools.partial(
    cached, functools.partial(numba.njit, nogil=True, fastmath={"contract"}, error_model="numpy")
)


def exp(x: Any) -> Any:
    return _applied(_exp, np.exp, x)


def log(x: Any) -> Any:
    return _applied(_log, np.log, x, 0.0)


def log1p(x: Any) -> Any:
    return _applied(_log, np.log1p, x, 1.0)


@overload(exp)
def _exp_of_one(x):  # type: ignore[no-untyped-def]  # numba compares the two signatures
    return lambda x: math.exp(x)


def _applied(compiled: Callable[..., bool], ufunc: np.ufunc, x: Any, *settings: float) -> Any:
    """A kernel says whether every value was an ordinary one. The others are left to numpy."""
    if type(x) is not np.ndarray or x.size < _WORTH_A_KERNEL:
        return ufunc(x)
    flat, out = np.asarray(x, np.float64).ravel(), np.empty(x.shape)
    flat.setflags(write=False)
    return out if compiled(flat, out.ravel(), *settings) else ufunc(x)


@_in_order
def _exp(x: Array, out: Array) -> bool:
    ordinary = True
    for i in range(len(x)):
        ordinary &= abs(x[i]) < 708
        rounded = x[i] / math.log(2) + _ROUNDER
        twos = rounded - _ROUNDER
        rest, total = x[i] - twos * _LN2_HIGH - twos * _LN2_LOW, 0.0
        for k in range(len(_EXP_SERIES)):
            total = total * rest + _EXP_SERIES[k]
        out[i] = total * np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    return ordinary


@_in_order
def _log(x: Array, out: Array, added: float) -> bool:
    ordinary = True
    for i in range(len(x)):
        value = x[i] + added
        ordinary &= (value > 1e-307) & (value < 1e308)
        bits = np.float64(value).view(np.int64)
        twos = np.int32((bits - _ROOT_OF_HALF) >> 32) >> 20
        rest = np.int64(bits - (np.int64(twos) << 52)).view(np.float64)
        ratio, total = (rest - 1) / (rest + 1), 0.0
        for k in range(len(_ATANH_SERIES)):
            total = total * (ratio * ratio) + _ATANH_SERIES[k]
        lost = (x[i] - (value - added)) / value
        out[i] = np.int32(twos) * _LN2_HIGH + (ratio * total + (lost + np.int32(twos) * _LN2_LOW))
    return ordinary
