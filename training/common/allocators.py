"""Passing over a log and fitting a network want opposite things of the memory allocator."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _set_glibc(setting: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(setting, value)


def return_freed_memory() -> None:
    """Or the passes leave gigabytes that the fit cannot reuse. Call it before importing Arrow."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    _set_glibc(_M_MMAP_THRESHOLD, 2 << 20)
    _set_glibc(_M_TRIM_THRESHOLD, 64 << 20)


def keep_freed_memory() -> None:
    """Or each step hands its tensors back to the kernel, and faults them in again."""
    _set_glibc(_M_MMAP_THRESHOLD, 32 << 20)
    _set_glibc(_M_TRIM_THRESHOLD, 256 << 20)
