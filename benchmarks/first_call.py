"""The wait for a first answer in a new process: with our programs, and with JAX's cache alone."""

import os
import subprocess
import sys
import tempfile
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
REPEATS = 3


def seconds(verb: str, setup: str, cache: str) -> list[float]:
    """Of the imports, of the first call and of the similar one."""
    plain = {k: x for k, x in os.environ.items() if "COMPILATION_CACHE" not in k}
    # The user's cache folder, on Linux and on macOS.
    environment = plain | {"XDG_CACHE_HOME": cache, "HOME": cache}
    command = [sys.executable, "-c", PROGRAM.format(*CALLS[verb], verb=verb, setup=setup)]
    return list(map(float, subprocess.check_output(command, env=environment).split()))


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
    args = options(__doc__, "first_call")
    report([row(verb) for verb in CALLS], args)
