"""The machine that a job runs on: its devices, cores and memory, and a notice on its terminal."""

import contextlib
import functools
import math
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

# The address space that XLA's compiler takes, most of it for the stacks and heaps of its threads.
_COMPILER_ADDRESSES = 2**29
# The compiler reuses what it has taken before, so this share of the free addresses is always left
# to a job. Else a tight cap would refuse even the smallest.
_LEAST_SHARE = 0.25


def backend() -> str:
    """The kind of device that programs go to here and now: "cpu", "gpu" or "tpu"."""
    chosen = jax.config.values["jax_default_device"]
    return getattr(chosen, "platform", chosen or jax.default_backend())


def is_accelerated() -> bool:
    return backend() != "cpu"


def local_devices() -> list[Any]:
    """This process's devices of the kind that `backend` names."""
    return jax.local_devices(backend=backend())


def on_cpu() -> contextlib.AbstractContextManager[Any]:
    """Makes the CPU the default device, unless the user has chosen one or has shut the CPU out."""
    if jax.default_backend() != "cpu" and jax.config.values["jax_default_device"] is None:
        with contextlib.suppress(RuntimeError):
            return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


def on_device[T](tree: T) -> T:
    """Converts NumPy leaves to JAX arrays. `jnp.asarray` may compile a program for each shape."""
    leaves, structure = jax.tree.flatten(tree)
    foreign = [x for x in leaves if not isinstance(x, jax.Array)]
    moved = iter(jax.device_put(foreign) if foreign else ())  # one call costs less than several
    return structure.unflatten([x if isinstance(x, jax.Array) else next(moved) for x in leaves])


def cores() -> int:
    """How many threads should feed the device."""
    if is_accelerated():
        return 1
    process = psutil.Process()
    count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return math.ceil(min(count or 1, _cgroup_cores()))


def processor() -> str:
    """A text that identifies the CPU's instruction set on Linux, and the host elsewhere."""
    info = Path("/proc/cpuinfo")
    first = info.read_text().partition("\n\n")[0] if info.exists() else ""
    kind = [x for x in first.splitlines() if x.startswith(("model", "flags", "Features", "CPU p"))]
    return "\n".join([platform.machine(), *(kind or [platform.node()])])


def compiler_options(short_sums: bool = False) -> dict[str, Any]:
    """With `short_sums`, XLA calls no library for a sum, which would store all its terms."""
    return {} if is_accelerated() else _cpu_options(short_sums)


@functools.cache
def _cpu_options(short_sums: bool) -> dict[str, Any]:
    """Options that make small loops faster, if this version of XLA still has them."""
    options: dict[str, Any] = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_multi_thread_eigen": False,
    }
    if short_sums:
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def memory_limit() -> float:
    """The bytes that a job can have."""
    limit = (local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    limit = min(limit, psutil.virtual_memory().total)
    if _cgroup_memory() < limit:
        # There is no swap to fall back on, so what the process holds already counts.
        limit = max(0, _cgroup_memory() - psutil.Process().memory_info().rss)
    return limit if is_accelerated() else min(limit, _free_address_space())


def _free_address_space() -> float:
    """The bytes that are left under `ulimit -v`. Beyond them XLA's compiler aborts the process."""
    if sys.platform != "linux":
        return math.inf
    import resource

    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return math.inf
    free = max(0, cap - psutil.Process().memory_info().vms)
    return max(free - _COMPILER_ADDRESSES, _LEAST_SHARE * free)


def check_memory(what: str, needed: float, advice: str) -> None:
    if needed > (limit := memory_limit()):
        raise ValueError(
            f"{what} would need about {needed / 2**30:,.1f} GiB of memory, and this process can "
            f"have {limit / 2**30:,.1f} GiB; {advice}"
        )


@functools.cache
def _cgroup_memory(root: Path = Path("/")) -> float:
    """The bytes that SLURM or a container allows this process, through Linux's control groups."""
    limits = _cgroup_settings(root, "memory", "memory.max", "memory.limit_in_bytes")
    return min((int(size) for (size,) in limits if size.isdigit()), default=math.inf)


@functools.cache
def _cgroup_cores(root: Path = Path("/")) -> float:
    """How many cores' worth of CPU time the process's control groups allow it."""
    limits = _cgroup_settings(root, "cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = (int(quota) / int(period) for quota, period in limits if quota.isdigit())
    return min(shares, default=math.inf)


def _cgroup_settings(root: Path, controller: str, new: str, *old: str) -> Iterator[list[str]]:
    """The words in file `new` (cgroup v2) or files `old` (v1), for our group and its parents."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, path = root / "sys/fs/cgroup" / (controllers and controller), Path(group.lstrip("/"))
        for folder in path, *path.parents:
            with contextlib.suppress(OSError):  # a container sees only some of the groups
                files = (mount / folder / name for name in (old if controllers else [new]))
                yield " ".join(file.read_text() for file in files).split()


@contextlib.contextmanager
def notice(text: str) -> Iterator[None]:
    """Shows a line on a terminal for as long as the block takes."""
    line, stream = f"jaxdrift: {text} ...", sys.stderr
    if is_terminal := stream is not None and stream.isatty():
        print(line, end="\r", file=stream, flush=True)
    try:
        yield
    finally:
        if is_terminal:
            print(" " * len(line), end="\r", file=stream, flush=True)
