"""The wait for a first answer in a new process: with our programs, with JAX's cache alone, and for
four verbs in one process, which can be compared with another checkout.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from report import pin, report

CHECKOUT = Path(__file__).parents[1]
# Each call, and one like it that should need no other program.
CALLS = {
    "integrate": ("model, np.linspace(0, 800, 201)", "model, np.linspace(0, 800, 202)"),
    "simulate": ("model, range(11), N=1000, runs=64", "model, range(12), N=500, runs=60"),
    "asymptote": ("model", "model.replace(eta=0.6)"),
    "optimize": ("model", "model.replace(delta=0.006)"),
}
PROGRAM = """
import time
began = time.perf_counter()
import jax, numpy as np, jaxdrift as jd
{setup}
verb, _ = jd.{verb}, jd.SCM
marks = [began, time.perf_counter()]
model = jd.SCM(0.5, delta=0.005)
for call in (lambda: verb({0})), (lambda: verb({1})):
    assert np.all(np.asarray(jax.block_until_ready(call()).code) == 0)
    marks.append(time.perf_counter())
print(*np.diff(marks))
"""
# JAX's persistent cache at its best, where it keeps even the smallest program, and none of ours.
JAX_ALONE = """
import os, jaxdrift._jax.program_store as store
store.folder = lambda: None
jax.config.update("jax_compilation_cache_dir", os.environ["XDG_CACHE_HOME"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
"""
ALL_VERBS = "import jax, numpy as np, jaxdrift as jd\nmodel = jd.SCM(0.5, delta=0.005)\n" + "".join(
    f"assert np.all(np.asarray(jax.block_until_ready(jd.{verb}({call})).code) == 0)\n"
    for verb, (call, _) in CALLS.items()
)
REPEATS = 3


def environment(cache: str | Path, checkout: Path = CHECKOUT) -> dict[str, str]:
    """For a process that imports that checkout, and has no other cache than this folder."""
    plain = {k: x for k, x in os.environ.items() if "COMPILATION_CACHE" not in k}
    # The user's cache folder, on Linux and on macOS.
    folders = {"XDG_CACHE_HOME": str(cache), "HOME": str(cache)}
    return plain | folders | {"PYTHONPATH": str(checkout.resolve()), "PYTHONSAFEPATH": "1"}


def seconds(verb: str, setup: str, cache: str) -> list[float]:
    """Of the imports, of the first call and of the similar one."""
    command = [sys.executable, "-c", PROGRAM.format(*CALLS[verb], verb=verb, setup=setup)]
    return list(map(float, subprocess.check_output(command, env=environment(cache)).split()))


def seconds_of_process(checkout: Path) -> float:
    """Of a whole process that calls all the verbs, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        subprocess.check_call([sys.executable, "-c", ALL_VERBS], env=environment(cache, checkout))
        return time.perf_counter() - began


def row_of_all_verbs(other: Path | None) -> dict[str, Any]:
    """The checkouts take turns, since a shared machine's speed changes."""
    checkouts = [CHECKOUT, other] if other else [CHECKOUT]
    rounds = [list(map(seconds_of_process, checkouts)) for _ in range(REPEATS)]
    ours, *theirs = map(min, zip(*rounds, strict=True))
    found = {"verb": "all four, with the imports", "empty cache (s)": ours}
    if other:
        found |= {"the other checkout (s)": theirs[0], "times as fast": theirs[0] / ours}
    return found


def row(verb: str) -> dict[str, Any]:
    times = []
    for setup in "", JAX_ALONE:
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (seconds(verb, setup, cache) for _ in range(1 + REPEATS))
        times.append((cold, list(map(min, zip(*warm, strict=True)))))
    (cold, ours), (_, jaxs) = times
    return {
        "verb": verb,
        "imports (s)": ours[0],
        "empty cache (s)": cold[1],
        "second process (s)": ours[1],
        "with JAX's cache alone (s)": jaxs[1],
        "ratio": jaxs[1] / ours[1],
        "similar call (s)": ours[2],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=1, help="how many cores to use (default 1)")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--against", metavar="CHECKOUT", help="the folder of another version")
    parser.add_argument(
        "--verbs", nargs="*", choices=CALLS, default=list(CALLS), help="those to time singly too"
    )
    args = parser.parse_args()
    other = args.against and Path(args.against)
    if other and not (other / "jaxdrift" / "__init__.py").is_file():
        parser.error(f"--against must be a checkout of jaxdrift, got {other}")
    pin(args.cores)
    report([*map(row, args.verbs), row_of_all_verbs(other)], args)
