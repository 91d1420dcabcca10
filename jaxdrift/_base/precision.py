"""Turns on float64: escapes from a plateau grow from asymmetries of 10⁻⁵, too fine for float32."""

import os


def enable_float64() -> None:
    if "JAX_ENABLE_X64" not in os.environ:
        import jax

        jax.config.update("jax_enable_x64", True)
