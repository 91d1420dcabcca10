"""Spreads independent pieces of work over devices and, under `jax.distributed`, over processes.

Each process takes one stretch of the pieces and shards it over its own devices. They talk only to
agree on the study at the start and to exchange their results at the end.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from .._fingerprint import fingerprint
from .._host import compiler_options, cores

SHARED, FIRST_AXIS, SECOND_AXIS = PartitionSpec(), PartitionSpec("d"), PartitionSpec(None, "d")


def threads() -> int:
    """How many should feed the devices. A CPU device keeps about one core busy for each."""
    return max(1, cores() // jax.local_device_count())


def sharded(function: Callable[..., Any], inputs: Any, outputs: Any, **options: Any) -> Any:
    """The compiled function, of which each local device does one part."""
    if jax.local_device_count() > 1:
        mesh = Mesh(np.array(jax.local_devices()), ("d",))
        function = jax.shard_map(
            function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
    return jax.jit(function, compiler_options=compiler_options() | options)


def own_share(count: int, *study: Any) -> range:
    """This process's pieces, once all processes are known to have made the same call."""
    if jax.process_count() > 1:
        digests = gathered(np.frombuffer(bytes.fromhex(fingerprint(count, *study)), np.uint8))
        if (digests != digests[0]).any():
            raise ValueError(
                "under jax.distributed all processes share one study and must pass the same "
                "arguments, but theirs differ"
            )
    each = -(-count // jax.process_count())
    return range(count)[each * jax.process_index() :][:each]


def gathered(array: np.ndarray) -> np.ndarray:
    """Every process's array, along a new first axis."""
    if jax.process_count() == 1:
        return array[None]
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(array))


def joined(rows: np.ndarray, count: int) -> np.ndarray:
    """All `count` rows, from those of each process's share."""
    if jax.process_count() == 1:
        return rows
    spare = -(-count // jax.process_count()) - len(rows)
    padded = np.concatenate([rows, np.zeros((spare, *rows.shape[1:]), rows.dtype)])
    return np.concatenate(gathered(padded))[:count]
