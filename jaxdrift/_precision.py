"""Plateaus grow from asymmetries of 10⁻⁵, which float32 cannot follow."""

import os


def enable_float64() -> None:
    if "JAX_ENABLE_X64" not in os.environ:
        import jax

        jax.config.update("jax_enable_x64", True)
