"""Real limits on this process, each lifted again at the end of its block. POSIX only."""

import contextlib
import ctypes
import os
import sys

import psutil
import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and permissions")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on the address space")
_CAPABILITY_VERSION, _OVERRIDES_PERMISSIONS = 0x20080522, 0b110


@contextlib.contextmanager
def _limited(name, value):
    import resource

    kind = getattr(resource, name)
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def disk_full_after(size_bytes):
    """A write beyond this size fails halfway, as on a full disk."""
    return _limited("RLIMIT_FSIZE", size_bytes)


def ram_left(size_bytes):
    return _limited("RLIMIT_AS", psutil.Process().memory_info().vms + size_bytes)


@contextlib.contextmanager
def read_only(folder):
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    try:
        for path, mode in modes.items():
            path.chmod(mode & ~0o222)
        with _bound_by_permissions():
            with pytest.raises(PermissionError):
                (folder / "probe").touch()
            yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


@contextlib.contextmanager
def _bound_by_permissions():
    """Root writes anywhere, unless this thread lays that capability down."""
    if os.geteuid():
        yield
        return
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~_OVERRIDES_PERMISSIONS
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0
