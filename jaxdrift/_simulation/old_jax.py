"""Lets JAX 0.10, the last for Python 3.11, and 0.11 run a loop as one kernel, as 0.12 does.

That makes one run eight times as fast, and many runs half as fast again. XLA's setting for it is an
entry of a map, which `compiler_options` cannot hold, and `XLA_FLAGS` is read before a library has a
say. So a private function of these versions is wrapped, and adds the entry to just those programs
that carry our marker. Delete this file with the support for them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._host import is_accelerated

IS_OLD = jax.__version__.startswith(("0.10.", "0.11."))
_MARKER = "jaxdrift_one_kernel"


@jax.custom_jvp
def barrier(never: Any, arrays: Any) -> Any:
    """These versions drop barriers before they fuse, but cannot see that this loop never runs."""

    def turn(loop: Any) -> Any:
        return jnp.array(False), jax.tree.map(jnp.negative, loop[1])

    return jax.lax.while_loop(lambda loop: loop[0], turn, (never, arrays))[1]


barrier.defjvp(lambda primals, tangents: (barrier(*primals), tangents[1]), symbolic_zeros=True)


def one_kernel_options() -> dict[str, Any]:
    return _marked() if IS_OLD and not is_accelerated() else {}


@functools.cache
def _marked() -> dict[str, Any]:
    from jax._src import compiler

    original = compiler.get_compile_options
    entry = _field(1, b"xla_cpu_small_while_loop_byte_threshold") + _field(2, b"1000000")
    # executable_build_options.debug_options.xla_backend_extra_options. Messages that follow one
    # another are merged.
    addition = _field(3, _field(3, _field(500, entry)))

    def get_compile_options(*args: Any, env_options_overrides: Any = None, **kwargs: Any) -> Any:
        overrides = env_options_overrides and dict(env_options_overrides)
        ours = overrides and overrides.pop(_MARKER, False)
        options: Any = original(*args, env_options_overrides=overrides, **kwargs)
        return (
            type(options).ParseFromString(options.SerializeAsString() + addition)
            if ours
            else options
        )

    compiler.get_compile_options = get_compile_options
    return {_MARKER: True}


def _field(number: int, payload: bytes) -> bytes:
    """In protobuf's wire format, for a payload below 128 bytes."""
    tag = number << 3 | 2
    return (
        bytes([tag] if tag < 128 else [tag & 127 | 128, tag >> 7]) + bytes([len(payload)]) + payload
    )
