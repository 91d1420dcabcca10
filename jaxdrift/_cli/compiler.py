"""XLA's settings for a process that is ours alone. The library itself changes none."""

import os

import jax
import platformdirs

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
    keep_programs()


def compile_quickly() -> None:
    """Takes effect only before JAX's first computation, and yields to the user's own XLA_FLAGS."""
    if jax.__version__.startswith("0.10."):
        os.environ.setdefault("XLA_FLAGS", _FLAGS_0_10)


def keep_programs(folder: str | None = None) -> None:
    """Turns JAX's persistent cache on, in the user's cache folder unless they have named one."""
    folder = folder or jax.config.values["jax_compilation_cache_dir"]
    jax.config.update(
        "jax_compilation_cache_dir", folder or platformdirs.user_cache_dir("jaxdrift")
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    # Equinox's runtime checks, which Diffrax uses, are callbacks that no cached program may hold.
    # The verbs have made the same checks already.
    os.environ.setdefault("EQX_ON_ERROR", "nan")
