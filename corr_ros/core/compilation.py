"""Notification of kernel compilations, without importing Numba."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

CacheMissListener = Callable[[str], object]  # takes the kernel's qualified name

_listeners: list[CacheMissListener] = []


@contextmanager
def listen_for_cache_misses(listener: CacheMissListener) -> Iterator[None]:
    """Within the block, any thread calls `listener` before it compiles a kernel.

    No lock is held, and the cache is read again afterwards, so `listener` may fill it.
    """
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def notify_cache_miss(kernel_name: str) -> None:
    for listener in tuple(_listeners):
        listener(kernel_name)
