"""Names for variables and columns that must not clash with those of a user."""

from collections.abc import Container, Hashable


def unused_name(name: str, taken: Container[Hashable], suffix: str = "_") -> str:
    """The name, with the suffix added as often as it takes to make it a new one."""
    while name in taken:
        name += suffix
    return name
