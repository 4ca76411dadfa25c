"""Several devices and hosts that run one program. With one host, all of this costs nothing."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from diffuse_jax.errors import RunError


def data_mesh(devices: Sequence[Any]) -> Mesh:
    """One axis, "data", along which the hosts come in their order."""
    ordered = sorted(devices, key=lambda device: device.process_index)
    return Mesh(np.array(ordered), "data", axis_types=(AxisType.Auto,))


def is_leader() -> bool:
    """Whether this host writes what only one should."""
    return jax.process_index() == 0


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Every host waits at the end of the block, and fails if any did, so that none hangs."""
    from jax.experimental import multihost_utils

    failed = True
    try:
        yield
        failed = False
    finally:
        hosts = multihost_utils.process_allgather(failed) if jax.process_count() > 1 else []
    if np.any(hosts):
        raise RunError(f"Process {np.argmax(hosts)} stopped. Its own output gives the cause.")
