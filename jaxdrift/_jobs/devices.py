"""Spreads independent pieces of work over devices and, under `jax.distributed`, over processes.

Each process takes one stretch of the pieces and shards it over its devices. Processes talk only to
agree on the study at the start and to exchange their results at the end.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from .._base.host import backend, cores, local_devices
from .._jax.fingerprint import fingerprint

FIRST_AXIS, SECOND_AXIS = PartitionSpec("d"), PartitionSpec(None, "d")

_ALONE = contextvars.ContextVar("alone", default=False)


def local_count() -> int:
    return len(local_devices())


def count() -> int:
    """The number of devices of all processes."""
    return jax.device_count(backend())


def threads() -> int:
    """How many threads should feed the devices. A CPU device uses about one core per thread."""
    return max(1, cores() // local_count())


def sharded(function: Callable[..., Any], outputs: Any = FIRST_AXIS) -> Callable[..., Any]:
    """The function, with the first axis of its arguments split among the local devices."""
    if local_count() == 1:
        return function
    mesh = Mesh(np.array(local_devices()), ("d",))
    return jax.shard_map(
        function, mesh=mesh, in_specs=FIRST_AXIS, out_specs=outputs, check_vma=False
    )


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """In this context the process does all of the work, and does not talk to the others."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def _processes() -> int:
    return 1 if _ALONE.get() else jax.process_count()


def agree_on(*study: Any) -> None:
    """Raises unless all processes have made the same call."""
    if _processes() > 1:
        digests = gathered(np.frombuffer(bytes.fromhex(fingerprint(*study)), np.uint8))
        if (digests != digests[0]).any():
            raise ValueError(
                "under jax.distributed all processes share one study and must pass the same "
                "arguments, but theirs differ"
            )


def own_share(total: int) -> range:
    """The pieces, out of `total`, that this process works on."""
    each = -(-total // _processes())
    return range(total)[each * (jax.process_index() % _processes()) :][:each]


def gathered(array: np.ndarray) -> np.ndarray:
    """Every process's array, along a new first axis."""
    if _processes() == 1:
        return array[None]
    from jax.experimental import multihost_utils

    # An exchange between CPUs gives up after 30 s. This waits for as long as the others live.
    with multihost_utils.live_devices(jax.devices()):
        pass
    return np.asarray(multihost_utils.process_allgather(array))


def joined(rows: np.ndarray, total: int) -> np.ndarray:
    """All `total` rows, from those of each process's share."""
    if _processes() == 1:
        return rows
    spare = -(-total // _processes()) - len(rows)
    padded = np.concatenate([rows, np.zeros((spare, *rows.shape[1:]), rows.dtype)])
    return np.concatenate(gathered(padded))[:total]
