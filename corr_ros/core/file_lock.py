"""An advisory lock between processes, which the kernel releases when its holder dies."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def lock_file(path: Path, should_wait: bool = True) -> Iterator[None]:
    """Create `path` and lock it exclusively; remove it on exit, unless it was renamed.

    Raises BlockingIOError if it is locked and `should_wait` is false. Nothing is locked on
    Windows, or on a file system without locks.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if should_wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise
            except OSError:
                pass
            if _is_linked(file.fileno(), path):  # else the previous holder has removed it
                try:
                    yield
                finally:
                    if _is_linked(file.fileno(), path):
                        path.unlink()
                return


def _is_linked(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
