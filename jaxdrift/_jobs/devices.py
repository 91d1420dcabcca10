"""Spreads independent pieces of work over threads, devices and processes.

Under `jax.distributed` each process takes one stretch of the pieces. Its threads take pieces from
that stretch, and shard each over the process's devices. Processes talk only to agree on the call at
the start and to exchange their results at the end.
"""

import collections
import contextlib
import contextvars
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from .._base.host import backend, cores, local_devices
from .._jax.fingerprint import fingerprint

FIRST_AXIS, SECOND_AXIS = PartitionSpec("d"), PartitionSpec(None, "d")

# JAX's context managers that decide where and how a program runs. Each holds for one thread only.
_SETTINGS = "default_device", "enable_x64", "default_matmul_precision", "debug_nans", "disable_jit"
# For each thread this many items are submitted ahead: enough to keep it busy, and few enough that
# the results which wait for their turn take little memory.
_ITEMS_AHEAD = 4

_ALONE = contextvars.ContextVar("alone", default=False)


def local_count() -> int:
    return len(local_devices())


def count() -> int:
    """The number of devices of all processes."""
    return jax.device_count(backend())


def threads() -> int:
    """How many threads should feed the devices. A CPU device uses about one core per thread."""
    return max(1, cores() // local_count())


def in_parallel[Item, Result](
    work: Callable[[Item, threading.Event], Result],
    items: Iterable[Item],
    workers: int,
    collect: Callable[[Item, Result], None] = lambda item, result: None,
) -> None:
    """Calls `work` for each item, and `collect` with the results in order.

    After a failure or Ctrl-C the event asks the others to stop.
    """
    cancelled, pending = threading.Event(), collections.deque()
    pool, settings = ThreadPoolExecutor(workers), jax.config.values

    def work_with_settings(item: Item) -> Result:
        with contextlib.ExitStack() as stack:
            for name in _SETTINGS:
                stack.enter_context(getattr(jax, name)(settings[f"jax_{name}"]))
            return work(item, cancelled)

    try:
        for item in items:
            pending.append((item, pool.submit(work_with_settings, item)))
            if len(pending) > _ITEMS_AHEAD * workers:
                oldest, future = pending.popleft()
                collect(oldest, future.result())
        for item, future in pending:
            collect(item, future.result())
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def shard_over_devices[Output](
    function: Callable[..., Output], outputs: PartitionSpec | tuple[PartitionSpec, ...] = FIRST_AXIS
) -> Callable[..., Output]:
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


def agree_on(*call: object) -> None:
    """Raises unless all processes have made the same call."""
    if _processes() > 1:
        digests = gather_from_processes(np.frombuffer(bytes.fromhex(fingerprint(*call)), np.uint8))
        if (digests != digests[0]).any():
            raise ValueError(
                "under jax.distributed all processes share one job and must pass the same "
                "arguments, but theirs differ"
            )


def own_share(total: int) -> range:
    """The pieces, out of `total`, that this process works on."""
    each = -(-total // _processes())
    return range(total)[each * (jax.process_index() % _processes()) :][:each]


def gather_from_processes(array: np.ndarray) -> np.ndarray:
    """Every process's array, along a new first axis."""
    if _processes() == 1:
        return array[None]
    from jax.experimental import multihost_utils

    # An exchange between CPUs gives up after 30 s. This waits for as long as the others live.
    with multihost_utils.live_devices(jax.devices()):
        pass
    return np.asarray(multihost_utils.process_allgather(array))


def join_shares(rows: np.ndarray, total: int) -> np.ndarray:
    """All `total` rows, from those of each process's share."""
    if _processes() == 1:
        return rows
    spare = -(-total // _processes()) - len(rows)
    padded = np.concatenate([rows, np.zeros((spare, *rows.shape[1:]), rows.dtype)])
    return np.concatenate(gather_from_processes(padded))[:total]


def gather_lists[Item](items: list[Item]) -> list[Item]:
    """The items of all processes, which may differ in number and in shape."""
    if _processes() == 1:
        return items
    # The bytes come from the other processes of this same job, and never from a file.
    data = np.frombuffer(pickle.dumps(items), np.uint8)
    longest = gather_from_processes(np.array(len(data))).max()
    rows = gather_from_processes(np.pad(data, (0, longest - len(data))))
    return [item for row in rows for item in pickle.loads(row.tobytes())]  # ignores the padding
