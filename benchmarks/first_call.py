"""The wait for a first answer in a new process, beside that of another checkout.

git worktree add ../release 3c23dd5
python benchmarks/first_call.py --beside ../release
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from report import options, report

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
verb, _ = jd.{verb}, jd.SCM
marks = [began, time.perf_counter()]
model = jd.SCM(0.5, delta=0.005)
for call in (lambda: verb({0})), (lambda: verb({1})):
    assert np.all(np.asarray(jax.block_until_ready(call()).code) == 0)
    marks.append(time.perf_counter())
print(*np.diff(marks))
"""
REPEATS = 2


def seconds(verb: str, checkout: Path, cache: str) -> list[float]:
    """Of the imports, of the first call and of the similar one."""
    plain = {k: x for k, x in os.environ.items() if "COMPILATION_CACHE" not in k}
    # The user's cache folder, on Linux and on macOS.
    environment = plain | {"XDG_CACHE_HOME": cache, "HOME": cache}
    command = [sys.executable, "-c", PROGRAM.format(*CALLS[verb], verb=verb)]
    return list(map(float, subprocess.check_output(command, cwd=checkout, env=environment).split()))


def row(verb: str, other: Path) -> dict[str, Any]:
    here, each = Path(__file__).parents[1], []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as cache:
            each.append([seconds(verb, checkout, cache) for checkout in (other, here, here)])
    theirs, cold, warm = (list(map(min, zip(*x, strict=True))) for x in zip(*each, strict=True))
    return {
        "verb": verb,
        "imports (s)": warm[0],
        "beside (s)": theirs[1],
        "empty cache (s)": cold[1],
        "ratio": theirs[1] / cold[1],
        "second process (s)": warm[1],
        "its ratio": theirs[1] / warm[1],
        "similar call (s)": warm[2],
        "that beside (s)": theirs[2],
    }


if __name__ == "__main__":
    args = options(__doc__, "first_call", paths=["beside"])
    report([row(verb, Path(args.beside)) for verb in CALLS], args)
