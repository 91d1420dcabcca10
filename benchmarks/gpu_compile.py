"""Compiles simulations, from start to records, with XLA's compiler for an H100. It needs no device.

It counts the kernels that one example launches, and the bytes that they read and write for each
run, and fails if a count is above its limit. These are counts, not timings. It needs
jax-cuda12-plugin, JAX of the same version, and nvidia-cuda-nvcc-cu12.
"""

import math
import os
import re
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from report import options, report

import jaxdrift as jd
from jaxdrift._base import host
from jaxdrift._core.tracking import to_tracked
from jaxdrift._jax.program import Skeleton
from jaxdrift._simulation import limits, random, segments

N = 1000
_AS_ON_A_GPU = mock.patch.multiple(host, backend=lambda: "gpu", local_devices=jax.local_devices)
# An operation by which each loop is known.
_MARKS = {"example": " xor(", "leap": " xor(", "row": " exponential("}


class Case(NamedTuple):
    model: Any
    most_kernels: int
    most_bytes: int
    engine: str = "overlaps"
    runs: int = 2**17


def cases() -> dict[str, Case]:
    erf = jd.SCM(0.5, delta=0.01)
    return {
        "erf": Case(erf, 4, 150),
        "LVQ1": Case(jd.LVQ(1, delta=1), 4, 150),
        "erf, K = M = 4": Case(erf.replace(K=4, M=4), 27, 6000),
        "erf, weights engine": Case(erf, 25, 300_000, "weights", 2**12),
        "erf, a leap": Case(erf, 102, 38_000, "diffusion", 2**14),
        "Softmax, a replayed row": Case(None, 5, 350, "replay", 2**14),
    }


def h100() -> Any:
    """Call it before JAX computes anything."""
    (nvcc,) = find_spec("nvidia.cuda_nvcc").submodule_search_locations
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={nvcc}"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # loads the plugin
    description = Path(__file__).with_name("h100.txt").read_text()
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(topology.devices, "d"), jax.P())


def compiled(case: Case, place: Any) -> str:
    """All that a plain call runs on the device. The start is factored on the host."""
    model, runs = case.model, np.arange(case.runs)
    with _AS_ON_A_GPU:
        engine = limits.choose_engine(model, case.engine, N, float).for_any_N(model)
    factors = engine.factor(
        model, jax.tree.map(lambda x: x[None], to_tracked(model, model.start()))
    )
    factors = jax.tree.map(lambda x: np.broadcast_to(x, (case.runs, *x.shape[1:])), factors)
    frame, arrays = Skeleton.split((engine, model, runs, factors, np.arange(33), np.int64(32)))

    def simulation(arrays: Any) -> Any:
        engine, model, runs, factors, *span = frame.join(arrays)
        keys = random.run_keys(0, runs)
        carry = engine.realise(model, keys, factors)
        return segments.segment(engine, model, keys, carry, *span, np.zeros(0, int))

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place) for x in arrays]
    return jax.jit(simulation).lower(shapes).compile().as_text()


def compiled_replay(settings: int, place: Any) -> str:
    """A sweep of `Softmax` over that many rates, on a stream with 8 columns."""
    X = np.random.default_rng(0).normal(size=(4096, 8))
    errors = jax.vmap(lambda eta: jd.replay(jd.Softmax(eta), X, X[:, 0] + X[:, 1] > 0).error)
    with _AS_ON_A_GPU:
        etas = jax.ShapeDtypeStruct((settings,), float, sharding=place)
        return jax.jit(errors).lower(etas).compile().as_text()


def size(text: str) -> int:
    """The bytes of all arrays that the text names, such as f64[2,128]."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", text)
    lengths = (map(int, re.findall(r"\d+", shape)) for _, shape in arrays)
    return sum(
        int(bits or 8) // 8 * math.prod(x) for (bits, _), x in zip(arrays, lengths, strict=True)
    )


def kernels(text: str, mark: str) -> list[int]:
    """The bytes of each kernel in the loop over examples, leaps or rows, less inner loops."""
    blocks, loops = dict(re.findall(r"^(?:ENTRY )?%(\S+) (.*?)^}", text, re.M | re.S)), []
    for body in map(blocks.get, re.findall(r"body=%([\w.-]+)", text)):
        fusions = [blocks[name] for name in re.findall(r" fusion\(.*?calls=%([\w.-]+)", body)]
        if (" while(" in body) == (mark == "leap") and any(_MARKS[mark] in x for x in fusions):
            # A fusion's first line lists its inputs and outputs.
            fused = [size(fusion.partition("\n")[0]) for fusion in fusions]
            copies = [2 * size(x) for x in re.findall(r"= (\S+) copy\(", body)]
            loops.append(fused + copies)
    return max(loops, key=len)


def row(name: str, case: Case, place: Any) -> dict[str, Any]:
    began, mark = time.perf_counter(), {"diffusion": "leap", "replay": "row"}.get(case.engine)
    text = compiled_replay(case.runs, place) if mark == "row" else compiled(case, place)
    each, libraries = (
        kernels(text, mark or "example"),
        set(re.findall(r'custom_call_target="([^"]+)', text)),
    )
    moved = sum(each) / case.runs
    within = len(each) <= case.most_kernels and moved <= case.most_bytes and not libraries
    return {
        "model": name,
        "kernels": len(each),
        "bytes for each run": moved,
        "library calls": ", ".join(libraries) or "none",
        "compilation (s)": time.perf_counter() - began,
        "within the limits": within,
    }


if __name__ == "__main__":
    args, place = options(__doc__, "gpu_compile", pinned=False), h100()
    report(rows := [row(name, case, place) for name, case in cases().items()], args)
    sys.exit(not all(each["within the limits"] for each in rows))
