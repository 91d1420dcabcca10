"""What the benchmarks share: options, timing, and the table with its JSON."""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.table import Table


def options(
    description: str | None,
    name: str,
    pinned: bool = True,
    **choices: list[str],
) -> argparse.Namespace:
    """Parses the command line and pins the process to its cores. Call it before using JAX."""
    parser = argparse.ArgumentParser(description=description)
    if pinned:
        parser.add_argument(
            "--cores", type=int, default=1, help="how many cores to use (default 1)"
        )
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name(f"{name}.json"))
    for option, allowed in choices.items():
        parser.add_argument(f"--{option}", choices=allowed, default=allowed[0])
    args = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # so that a first call compiles
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_enable_compilation_cache", False)
    if pinned:
        pin(args.cores)
    return args


def pin(cores: int) -> None:
    """Confines every thread, where the system can (not on macOS)."""
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, allowed)


def timed(call: Callable[[], Any], repeats: int = 5) -> tuple[Any, float, float]:
    """The result, the best time of the repeats, and what the first call took beyond that."""
    import jax

    times, result = [], None
    for _ in range(1 + repeats):
        began = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return result, min(times), times[0] - min(times)


def in_turns(*calls: Callable[[], Any], rounds: int = 10) -> list[float]:
    """The best time of each. A shared machine's speed changes from second to second."""
    times = [[timed(call, 0)[1] for call in calls] for _ in range(rounds)]
    return [min(own) for own in zip(*times, strict=True)]


def report(rows: list[dict[str, Any]], args: argparse.Namespace) -> None:
    import jax

    import jaxdrift  # noqa: F401

    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    packages = "jaxdrift", "jax", "numpy", "scipy", "numba"
    setting = {
        "cpu": names[0] if names else platform.processor(),
        "devices": [device.device_kind for device in jax.devices()],
        "python": platform.python_version(),
        **{name: sys.modules[name].__version__ for name in packages if name in sys.modules},
        **{name: value for name, value in vars(args).items() if name != "out"},
    }
    columns = list({name: None for row in rows for name in row})
    table = Table(*columns, caption=", ".join(f"{k} {v}" for k, v in setting.items()))
    for row in rows:
        cells = (row.get(name, "") for name in columns)
        table.add_row(
            *(f"{float(f'{x:.3g}'):g}" if isinstance(x, float) else str(x) for x in cells)
        )
    Console(width=130).print(table)
    args.out.write_text(json.dumps({"setting": setting, "rows": rows}, indent=1))
