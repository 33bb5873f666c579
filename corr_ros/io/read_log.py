"""A log of the input files that the readers use, so that a cached result can be validated."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAX_HASHED_BYTES = 16_384  # a calibration; larger files are identified by their modification time

_active_logs: dict[int, dict[str, str]] = {}


@contextmanager
def collect_reads() -> Iterator[dict[str, str]]:
    """Yield the fingerprint, by absolute path, of each file that any thread logs in the block."""
    log: dict[str, str] = {}
    _active_logs[id(log)] = log
    try:
        yield log
    finally:
        del _active_logs[id(log)]


def log_read(path: Path) -> None:
    """Log a file that is about to be read, or whose absence affects the result."""
    for log in list(_active_logs.values()):
        if (name := str(path.absolute())) not in log:
            log[name] = compute_file_fingerprint(path)


def compute_file_fingerprint(path: Path) -> str:
    """Return text that changes with the content of `path`; it is empty if there is no such file."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            with os.scandir(path) as entries:
                names = sorted(e.name for e in entries if e.name[0] != "." and not e.is_dir())
            content = os.fsencode("/".join(names))
        elif stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_HASHED_BYTES:
            content = path.read_bytes()
        else:
            return f"{status.st_size}:{status.st_mtime_ns}"
    except OSError:
        return ""
    return hashlib.sha256(content).hexdigest()[:16]
