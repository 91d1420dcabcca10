"""Checks an accelerator within ten minutes: every engine's numbers against the CPU's, and then the
headline benchmarks. It exits with 1 if a row fails, and with 2 if there is no accelerator.
"""

import argparse
import functools
import multiprocessing
import sys
import time
from collections.abc import Callable
from multiprocessing.pool import AsyncResult
from pathlib import Path

import jax
import numpy as np
from device_cases import BENCHMARKS, COMPARISONS, Benchmark, Numbers
from report import report, timed

# No row begins later than this, which leaves the last one a minute.
_SECONDS = 540
# A rehearsal's benchmarks have this many times fewer runs or cells.
_SHRINKING = 256

Row = dict[str, str | float]


def numbers(name: str) -> Numbers:
    return {key: np.asarray(x) for key, x in COMPARISONS[name].compute().items()}


def keep_to_the_cpu() -> None:
    jax.config.update("jax_platforms", "cpu")


def compared(name: str, on_the_cpu: AsyncResult, deadline: float) -> Row:
    found = numbers(name)
    expected = on_the_cpu.get(timeout=max(0, deadline - time.monotonic()))
    differences = {key: relative_difference(found[key], x) for key, x in expected.items()}
    worst, allowed = max(differences, key=differences.__getitem__), COMPARISONS[name].tolerance
    verdict = "ok" if differences[worst] <= allowed else f"DIFFERS in {worst}"
    return {"verdict": verdict, "difference": differences[worst], "allowed": allowed}


def relative_difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference as a share of the largest value. No case has a NaN, so none agrees."""
    if found.shape != expected.shape or not np.isfinite([found, expected]).all():
        return np.inf
    return float(abs(found - expected).max() / abs(expected).max())


def measured(benchmark: Benchmark, shrinking: int) -> Row:
    count = max(1, benchmark.count // shrinking)
    errors, seconds, _ = timed(functools.partial(benchmark.errors, count), repeats=2)
    each = 1e9 * seconds / (count * benchmark.units_in_each)
    verdict = "ok" if np.isfinite(errors).all() else "FAILED: some errors are NaN"
    return {"verdict": verdict, "ns": each, "for": benchmark.unit, "at once": count}


def attempted(name: str, work: Callable[[], Row], deadline: float) -> Row:
    """The table's row. A call that fails on the device does not stop the others."""
    if (began := time.monotonic()) > deadline:
        return {"name": name, "verdict": "NOT RUN: out of time"}
    try:
        row = work()
    except Exception as error:
        print(f"{name}: {error!r}", file=sys.stderr)
        row = {"verdict": f"FAILED: {type(error).__name__}"}
    print(f"{name}: {row['verdict']}", file=sys.stderr)
    return {"name": name, "seconds": time.monotonic() - began, **row}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--only", default="", metavar="WORD", help="the rows with it in their name")
    parser.add_argument(
        "--rehearse", action="store_true", help="small, with two CPU devices as the accelerator"
    )
    args = parser.parse_args()
    if not any(args.only in name for name in COMPARISONS | BENCHMARKS):
        parser.error(f"--only must be part of one of {list(COMPARISONS | BENCHMARKS)}")
    return args


def main() -> int:
    args, deadline = arguments(), time.monotonic() + _SECONDS
    if args.rehearse:
        keep_to_the_cpu()
        jax.config.update("jax_num_cpu_devices", 2)
    elif jax.default_backend() == "cpu":
        print(
            "JAX finds no accelerator, so nothing was checked. For an NVIDIA GPU install "
            "'.[cuda13]' or '.[cuda]'; --rehearse tries this command on the CPU.",
            file=sys.stderr,
        )
        return 2

    # The CPU works in a process that never sees the device, and is done before anything is timed.
    with multiprocessing.get_context("spawn").Pool(1, keep_to_the_cpu) as pool:
        asked = {x: pool.apply_async(numbers, [x]) for x in COMPARISONS if args.only in x}
        rows = [
            attempted(name, functools.partial(compared, name, answer, deadline), deadline)
            for name, answer in asked.items()
        ]
    shrinking = _SHRINKING if args.rehearse else 1
    rows += [
        attempted(name, functools.partial(measured, benchmark, shrinking), deadline)
        for name, benchmark in BENCHMARKS.items()
        if args.only in name
    ]
    report(rows, args)
    failed = [row["name"] for row in rows if row["verdict"] != "ok"]
    print(f"FAILED: {failed}" if failed else f"All {len(rows)} rows are ok.")
    if args.rehearse:
        print("This was a rehearsal on the CPU: no accelerator was checked.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
