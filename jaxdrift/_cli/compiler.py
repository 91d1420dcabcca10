"""XLA's settings for a process that is ours alone. The library itself changes none."""

import os

import jax

from .._checks import require_float64
from .._precision import enable_float64

# These halve the time that JAX 0.10 takes to compile for a CPU. Later versions are faster without
# them, and abort on a flag that they do not know.
_FLAGS_0_10 = (
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_multi_thread_eigen=false "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_optimization_level=1"
)


def prepare() -> None:
    """What every command does before it computes."""
    enable_float64()
    require_float64("The command line")
    compile_quickly()


def compile_quickly() -> None:
    """Takes effect only before JAX's first computation, and yields to the user's own XLA_FLAGS."""
    if jax.__version__.startswith("0.10."):
        os.environ.setdefault("XLA_FLAGS", _FLAGS_0_10)
