"""How a model declares its fields, and how their numbers are addressed by dotted path."""

import dataclasses
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from .._checks import FINITE, Range

T = TypeVar("T")

# In place of a range: the numbers are values of the model's field that holds this module.
INHERITED = Range()


def static(**options: Any) -> Any:
    """Declares a field whose every value has its own compiled programs."""
    return eqx.field(static=True, **options)


def part() -> Any:
    """Declares a field that holds a name, a function, or a module with numbers of its own."""
    return eqx.field()


def real(allowed: Range, several: bool = False, **options: Any) -> Any:
    """Declares a field that holds a number within `allowed`, or a tuple of `several`."""
    return eqx.field(metadata={"range": allowed, "several": several}, **options)


def optional(
    default: Any, allowed: Range | None = None, several: bool = False, **options: Any
) -> Any:
    """Declares a field that is given by keyword, and shown only if it is."""
    metadata = {"hidden": default, **({"range": allowed, "several": several} if allowed else {})}
    return eqx.field(default=default, kw_only=True, metadata=metadata, **options)


def with_fields(module: T, **fields: Any) -> T:
    """A copy with those fields as they are given: no constructor runs."""
    copy = object.__new__(type(module))
    for field in dataclasses.fields(module):  # pyright: ignore[reportArgumentType]
        object.__setattr__(copy, field.name, fields.get(field.name, getattr(module, field.name)))
    return copy


def with_entry(entries: tuple[Any, ...], index: str, value: Any) -> tuple[Any, ...]:
    return (*entries[: int(index)], value, *entries[int(index) + 1 :])


def with_values(module: T, values: dict[str, Any]) -> T:
    """`with_fields`, where a name may also be that of a tuple's entry, as "variances.0" is."""
    for path, value in values.items():
        name, _, index = path.partition(".")
        value = with_entry(getattr(module, name), index, value) if index else value
        module = with_fields(module, **{name: value})
    return module


def leaves_by_path(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace("._numbers", ""): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def scalar_paths(tree: Any) -> list[str]:
    """The path of every single number. An entry of a vector is "eta.values.0"."""
    return [
        f"{path}.{i}" if leaf.ndim else path
        for path, leaf in leaves_by_path(tree).items()
        if leaf.ndim < 2
        for i in range(leaf.size)
    ]


def read(tree: Any, path: str) -> Any:
    leaves, (vector, _, index) = leaves_by_path(tree), path.rpartition(".")
    return leaves[path] if path in leaves else leaves[vector][..., int(index)]


def write(tree: T, values: dict[str, Any]) -> T:
    leaves = leaves_by_path(tree)
    for path, value in values.items():
        vector, _, index = path.rpartition(".")
        if path in leaves:
            leaves[path] = value
        else:
            leaves[vector] = jnp.asarray(leaves[vector]).at[..., int(index)].set(value)
    return jax.tree.unflatten(jax.tree.structure(tree), leaves.values())


def range_at(node: Any, path: str) -> Range:
    allowed = FINITE
    for name in path.split("."):
        if field := getattr(node, "__dataclass_fields__", {}).get(name):
            own = field.metadata.get("range", FINITE)
            node, allowed = getattr(node, name, None), allowed if own is INHERITED else own
        elif isinstance(node, tuple | list) and name.isdigit():
            node = node[int(name)]
    return allowed
