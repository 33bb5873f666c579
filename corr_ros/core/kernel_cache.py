"""The disk cache of compiled kernels, addressed by a fingerprint of everything that they contain.

Numba's own cache checks only the kernel's source file, so it misses a change to a callee or a
constant in another module. Its shared index also races when two processes compile at once.
"""

import hashlib
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic
from numba.core.runtime.nrt import rtsys
from numba.core.serialize import dumps

from corr_ros.core.disk_cache import replace_file
from corr_ros.core.file_lock import lock_file

_VERSIONED_LIBRARIES = {"numba", "llvmlite", "numpy", *sys.stdlib_module_names}
_SUPERSEDED_LIFETIME_S = 30 * 86_400  # another installation may share the cache directory


class KernelCache(FunctionCache):
    """One file for each kernel, fingerprint, signature and processor type."""

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher.py_func)  # type: ignore[no-untyped-call]
        self._dispatcher = dispatcher
        shared_directory = numba.config.CACHE_DIR  # type: ignore[attr-defined]
        self._directory = Path(shared_directory or self.cache_path)
        self._search_directories = [self._directory]
        if not shared_directory:  # an installation may be read-only, with the kernels compiled
            source_path = Path(dispatcher.py_func.__code__.co_filename)
            self._search_directories.append(source_path.with_name("__pycache__"))
        self.kernel_name = f"{dispatcher.py_func.__module__}.{dispatcher.py_func.__name__}"

    def has_overload(self, sig: Any) -> bool:
        return self._find_file(sig) is not None

    @contextmanager
    def lock_overload(self, sig: Any) -> Iterator[None]:
        """Wait for any process that is compiling this overload, so that its result is loaded."""
        with ExitStack() as stack:
            with suppress(OSError):
                self._directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_file(self._get_path(sig).with_suffix(".lock")))
            yield

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load machine code without importing the compiler, which takes a third of a short run."""
        rtsys.initialize(target_context)
        if (path := self._find_file(sig)) is None:
            return None
        try:
            payload = pickle.loads(path.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):  # truncated by a power loss
            return None
        return self._impl.rebuild(target_context, payload)

    def save_overload(self, sig: Any, data: Any) -> None:
        """Store `data` atomically. Without disk space, the next process compiles again."""
        if not self._impl.check_cachable(data):
            return
        with suppress(OSError):
            self._remove_superseded_files()
            replace_file(self._get_path(sig), dumps(self._impl.reduce(data)))  # type: ignore[no-untyped-call]

    def _find_file(self, signature: Any) -> Path | None:
        name = self._get_path(signature).name
        paths = (directory / name for directory in self._search_directories)
        return next((path for path in paths if os.access(path, os.R_OK)), None)

    def _get_path(self, signature: Any) -> Path:
        codegen = self._dispatcher.targetctx.codegen()
        argument_types = getattr(signature, "args", signature)
        versions = sys.version_info[:2], numba.__version__, np.__version__
        variant = _hash_text(f"{versions}{codegen.magic_tuple()}{_describe_types(argument_types)}")
        fingerprint = compute_fingerprint(self._dispatcher)
        return self._directory / f"{self.kernel_name}-{fingerprint}-{variant}.nbc"

    def _remove_superseded_files(self) -> None:
        fingerprint = compute_fingerprint(self._dispatcher)
        for path in self._directory.glob(f"{self.kernel_name}-*"):
            is_old = time.time() - path.stat().st_mtime > _SUPERSEDED_LIFETIME_S
            if is_old and fingerprint not in path.name:
                path.unlink()


@cache
def compute_fingerprint(dispatcher: Any) -> str:
    """Hash the code and options of `dispatcher`, and every callee and constant that it names."""
    return _hash_text("\n".join(_describe_value(dispatcher, set())))


def _describe_value(value: Any, visited: set[int]) -> Iterator[str]:
    if isinstance(value, Dispatcher):
        yield from _describe_value(value.targetoptions, visited)
        yield from _describe_value(value.py_func, visited)
    elif isinstance(value, _Intrinsic):
        # The module also registers types and operators, which no kernel names.
        yield _hash_file(value._defn.__code__.co_filename)
        yield from _describe_value(value._defn, visited)
    elif isinstance(value, FunctionType):
        yield f"{value.__module__}.{value.__qualname__}"
        if id(value) not in visited and not _is_library(value.__module__):
            visited.add(id(value))
            yield from _describe_value(_list_dependencies(value), visited)
    elif isinstance(value, CodeType):
        yield f"{value.co_code.hex()}{value.co_names}{value.co_varnames}"
        yield from _describe_value(value.co_consts, visited)
    elif isinstance(value, tuple | list):
        yield f"{len(value)}{getattr(value, '_fields', '')}"
        for item in value:
            yield from _describe_value(item, visited)
    elif isinstance(value, dict):
        yield from _describe_value(sorted(value.items(), key=lambda item: str(item[0])), visited)
    elif isinstance(value, set | frozenset):
        yield str(sorted(map(repr, value)))
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, type):
        yield f"{value.__module__}.{value.__qualname__}{getattr(value, '_fields', '')}"
    elif isinstance(value, int | float | str | bytes | np.generic | np.dtype | numba.types.Type):
        yield repr(value)
    else:
        yield getattr(value, "__name__", type(value).__name__)


def _list_dependencies(function: Callable[..., Any]) -> list[Any]:
    """Return the code, defaults, closure values and globals of `function`."""
    names = list(dict.fromkeys(_list_names(function.__code__)))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [v for v in values if isinstance(v, ModuleType) and not _is_library(v.__name__)]
    values += [vars(module)[name] for module in modules for name in names if name in vars(module)]
    return [function.__code__, function.__defaults__, *values]


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _describe_types(numba_types: Any) -> list[Any]:
    """Numba's name of a named tuple type omits the field names, and so their order."""
    return [
        (str(item), getattr(item, "fields", ()), _describe_types(item))
        if isinstance(item, numba.types.BaseTuple)
        else str(item)
        for item in numba_types
    ]


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _VERSIONED_LIBRARIES


@cache
def _hash_file(path: str) -> str:
    return _hash_text(Path(path).read_text("utf-8"))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
