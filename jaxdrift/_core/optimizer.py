"""The contract of an optimiser. The built-in ones are in `_optimizers`."""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar, Protocol, Self

from jaxtyping import Array, ArrayLike, Float

from .._base.checks import Condition, on_host
from .authorship import trusted
from .fields import derived
from .settings import AbstractSettings, check_members
from .timeline import Timeline

# Blocks of K rows by name: vectors, or their overlaps with any other vectors.
Blocks = dict[str, Float[Array, "K n"]]
Numbers = dict[str, Array]

_ONE_EXAMPLE = 1 - 1e-12  # a span of 1/N, times N, may round to this


@trusted
class AbstractOptimizer(AbstractSettings):
    """How a learner's step changes the students. The defaults are those of plain descent.

    A subclass declares its numbers as fields, and redefines what it needs. The theory and the
    engines then follow from the same few methods, which are checked when it is first used.

    >>> class Halved(AbstractOptimizer):
    ...     def move(self, vectors, descent, decay, duration):
    ...         return {"students": descent / 2 + decay}
    >>> halved = jd.asymptote(jd.LVQ(2, delta=0.1, optimizer=Halved()))
    >>> bool(np.isclose(halved.error, jd.asymptote(jd.LVQ(1, delta=0.1)).error))
    True
    """

    # The optimiser's blocks of K vectors, each with the multiple of the students that it starts as.
    # The first block predicts, and the learner's step is computed from the block "students".
    vectors: ClassVar[dict[str, float]] = {"students": 1}
    # The names of its further variables, which a signal drives. Results have them by name.
    numbers: ClassVar[tuple[str, ...]] = ()
    # The signal. "loss" is the learner's loss, and each variable is then one number, which changes
    # after the move. "squares" is the mean of (aξ − cW)² over the coordinates of each band. Each
    # variable then has the shape (K, bands), and changes before the move.
    follows: ClassVar[str] = "loss"
    # The names of its fields that are spans of α, and of those that are rates. Runs refuse a span
    # below 1/N and a rate above N, and the theory chooses its solver by them.
    spans: ClassVar[tuple[str, ...]] = ()
    rates: ClassVar[tuple[str, ...]] = ()
    # Whether each student is scaled back to its former length after every move.
    keeps_lengths: ClassVar[bool] = False

    # In a search for a fixed point, the squared lengths to keep and the rate of a return to them.
    _anchor: Any = derived()

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        check_members(cls, AbstractOptimizer)

    def __check_init__(self) -> None:
        object.__setattr__(self, "_anchor", None)  # unset, it would make another pytree than a copy

    def move(self, vectors: Blocks, descent: Array, decay: Array, duration: ArrayLike) -> Blocks:
        """Each block's change in one step, which lasts for duration = 1/N.

        `descent` is (η/N)(aξ − cW) and `decay` is −(γ/N) W. The result must be a linear combination
        of these and of the blocks, which vanishes with the duration. The theory and the overlaps
        engine rely on that, and pass overlaps in place of the vectors.
        """
        return {"students": descent + decay}

    def pace(self, numbers: Numbers) -> Any:
        """The factor on η, of the signal's shape."""
        return 1

    def first_numbers(self, signal: Array) -> Numbers:
        """The `numbers` at the start, where the signal has this mean."""
        return {}

    def gains(self, numbers: Numbers, signal: Array) -> Numbers:
        """N times the change of the `numbers` in a step with that signal, and affine in it."""
        return {}


_DESCENT = AbstractOptimizer()


class WithOptimizer(Protocol):
    """What the functions below need of a model, whose own class is built on this module."""

    @property
    def optimizer(self) -> Any: ...
    @property
    def spectrum(self) -> Any: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def timeline(self) -> Timeline: ...
    @property
    def eta(self) -> Any: ...
    def at(self, alpha: ArrayLike) -> Self: ...
    def parameters(self) -> dict[str, Array]: ...


def optimizer_of(model: WithOptimizer) -> AbstractOptimizer:
    optimizer = model.optimizer
    return _DESCENT if optimizer is None else optimizer


def uses_optax(model: WithOptimizer) -> bool:
    return getattr(model.optimizer, "_is_transformation", False)


def check_has_flow(model: WithOptimizer, user: str) -> None:
    if uses_optax(model):
        raise ValueError(
            f"{user} cannot follow an Optax transformation, which needs real vectors. Use simulate "
            "with the weights engine, or replay. In the theory, RMSprop(memory) stands for Adam "
            "and RMSprop, Momentum(memory) for a long momentum, and plain descent for SGD"
        )


def signal_of(model: WithOptimizer) -> str | None:
    """What the optimiser's numbers follow: "loss", "squares", or None if it has no numbers."""
    optimizer = optimizer_of(model)
    return optimizer.follows if optimizer.numbers else None


def signal_shape(model: WithOptimizer) -> tuple[int, ...]:
    """The shape of the signal, and of each of the optimiser's numbers."""
    bands = 1 if model.spectrum is None else model.spectrum.count
    return (model.shape[0], bands) if signal_of(model) == "squares" else ()


def optimizer_rate(model: WithOptimizer) -> Any:
    """The rate of the optimiser's fastest change."""
    optimizer = optimizer_of(model)
    of_spans = sum(1 / getattr(optimizer, name) for name in optimizer.spans)
    return of_spans + sum(getattr(optimizer, name) for name in optimizer.rates)


def span_conditions(
    model: WithOptimizer, N: ArrayLike, t0: ArrayLike, t1: ArrayLike
) -> Iterator[Condition]:
    """From t0 to t1, each of the optimiser's spans is at least one example long."""

    def explain(path: str, shortest: ArrayLike) -> str:
        return (
            f"{path} = {shortest:g} is shorter than one example: it must be at least 1/N, "
            f"got N = {N}"
        )

    for path in (f"optimizer.{name}" for name in optimizer_of(model).spans):
        scheduled = {key: values for key, values, _ in model.timeline.values(t0, t1)}
        values = (model.parameters() | scheduled)[path]
        shortest = on_host(values).min()
        yield Condition(shortest * N >= _ONE_EXAMPLE, functools.partial(explain, path, shortest))


def of_learner(model: WithOptimizer, extras: dict[str, Array]) -> dict[str, Any]:
    """The extras without the optimiser's numbers, which may be huge without any divergence."""
    return {name: x for name, x in extras.items() if name not in optimizer_of(model).numbers}
