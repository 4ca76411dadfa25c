"""Settings of the whole process. They are the command line's to make, and never the library's."""

import ctypes
import os
import platform
import signal
import threading

from diffuse_jax.files import cache_folder

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as Ctrl-C does."""


def configure() -> None:
    """Call this before JAX is imported."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder()))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if platform.libc_ver()[0] == "glibc":
        # XLA allocates its scratch memory anew in each step. By default glibc maps and unmaps so
        # large a block every time, and the page faults take a third of a training step on the CPU.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)


def catch_termination() -> None:
    """Call this after `DistributedConfig.join`, which installs a handler of its own."""

    def terminate(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, terminate)
