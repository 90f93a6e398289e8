"""Threads for the kernels.

Numba's own threading layers are avoided: one is unsafe after a fork, the other under concurrent callers.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

WORTH_A_THREAD = 1 << 16  # elements of light work
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _torch_thread_pool() -> Callable[..., None] | None:
    """The entry point of the OpenMP runtime that torch is linked to, where it has GNU's interface."""
    try:
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = (_Callback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start


_pool = _torch_thread_pool()


def _forget_pool() -> None:
    global _pool
    _pool = None  # its threads do not exist in a forked child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)


def share(work: Callable[[np.ndarray], None], tasks: int) -> None:
    """Call `work(counter)` on torch's number of threads; each claims tasks from the shared counter.

    Torch's workers spin for milliseconds after every operation, so threads of our own would fight them for
    cores. Borrowing those workers avoids that.
    """
    counter = np.zeros(1, np.int64)
    threads = torch.get_num_threads()
    if min(threads, tasks) <= 1:
        return work(counter)
    errors: list[BaseException] = []

    def guarded(_: object = None) -> None:
        try:
            work(counter)
        except BaseException as error:
            errors.append(error)

    if _pool is not None:
        _pool(_Callback(guarded), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as executor:
            for _ in range(threads - 1):
                executor.submit(guarded)
            guarded()
    if errors:
        raise errors[0]
