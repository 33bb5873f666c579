"""Small files that are costly to compute, and may be deleted at any time."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from threading import get_native_id

_DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    if directory := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(directory) / "corr_ros"
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "corr_ros"


def read_cache_file(name: str) -> bytes | None:
    """Return the content of cache file `name`; None if absent or corrupt, as after a power loss."""
    try:
        data = (get_cache_directory() / name).read_bytes()
    except OSError:
        return None
    digest, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write_cache_file(name: str, content: bytes) -> None:
    """Write `content` atomically to cache file `name`. Do nothing if that is not writable."""
    with suppress(OSError):
        replace_file(get_cache_directory() / name, hashlib.sha256(content).digest() + content)


def replace_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that concurrent readers and writers see only complete files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{get_native_id()}.tmp")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
