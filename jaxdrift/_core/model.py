"""The contract of a learner: three methods that it must state, and a few that it may."""

import abc
import inspect
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from . import means, measure, step_averages
from .authorship import default, keeps_default, trusted
from .fields import PARTS
from .flow import public_flow
from .orders import closed_form
from .state import State
from .step import (
    Averages,
    Example,
    Inputs,
    Learner,
    MeanStep,
    Nodes,
    Step,
    has_method,
    has_target,
    needs_loss,
)
from .tracking import check_fits
from .traits import Traits
from .world import layout_of


@trusted
class AbstractModel(Learner):
    """A learner. A subclass states `start`, `step` and `error`, and every verb then works.

    A subclass inherits the fields `eta`, `delta`, `gamma`, `switches` and `order`, and may add
    more. The verbs evaluate schedules before they call a method, so there `self.eta` is a number. A
    subclass that defines `__init__` takes one argument for each of those fields.

    It also inherits the fields `drift`, `teacher_overlaps`, `tasks`, `spectrum` and `optimizer`,
    which such an `__init__` may leave to `replace`.

    Its methods see one task at a time, and read the teachers' overlaps from `state.T`
    and their fields' covariance from `state.covariance`.

    For `Feedback` and `data=` a learner needs a method `loss(example, state, alpha)`: the one
    number that it observes of an example before its step. With that, `error` is optional.

    For `replay` it may have a method `predict(example, state, alpha)`, its answer to an input.
    There its methods may read only `example.h`, `example.target`, `state.Q` and the extras.

    The theory averages `step` and `loss` by a quadrature, unless the learner has closed forms in
    `mean_step` and `mean_loss`. Those are checked against samples when they are first used, and do
    not pass to a subclass that changes what they average.

    >>> class Hebb(AbstractModel):
    ...     def start(self):
    ...         return jd.State(R=[[0]], Q=[[1]])
    ...     def step(self, example, state, alpha):
    ...         return jd.Step(a=jax.numpy.sign(example.b))
    ...     def error(self, state, alpha=0):
    ...         return jax.numpy.arccos(state.R[0, 0] / state.Q[0, 0] ** 0.5) / np.pi
    >>> round(float(jd.integrate(Hebb(eta=1), [5]).error[0]), 4)
    0.1753
    """

    # How many standard normal numbers an `Example` carries.
    noises: ClassVar[int] = 0
    # Whether renumbering the students leaves the learner the same.
    exchangeable: ClassVar[bool] = False
    # The names of the axes of each of `observables` and of the extras.
    observable_dims: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        fields = inspect.get_annotations(cls)
        for name in {*fields, *vars(cls)}:
            is_method = inspect.isfunction(getattr(AbstractModel, name, None))
            if name in PARTS or (is_method and name in fields):
                raise TypeError(
                    f"{cls.__name__} cannot declare {name!r}, since every model has its own use "
                    "for that name; choose another"
                )

    def __check_init__(self) -> None:
        if type(self).error is AbstractModel.error and not has_method(self, "loss"):
            raise TypeError(f"{type(self).__name__} must define error(state, alpha), or a loss")

    @abc.abstractmethod
    def start(self) -> State:
        """The default start. Its shapes give K and M, and its extras those of every state."""

    @abc.abstractmethod
    def step(self, example: Example, state: State, alpha: ArrayLike = 0) -> Step:
        """The learning rule. Every engine calls this method."""

    @default
    @measure.for_any_state
    def error(self, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        """The generalisation error; by default the mean of `loss`."""
        if not needs_loss(self):
            raise TypeError(
                f"{type(self).__name__}.error cannot use the inherited one; leave it out to get "
                "the mean of loss"
            )
        return means.mean_loss_of(self, state, alpha)

    @default
    def inputs(self, alpha: ArrayLike = 0) -> Inputs:
        """The distribution of the inputs; by default standard normal."""
        return Inputs(jnp.ones(1), jnp.zeros((1, self.shape[1])), jnp.ones(1))

    @default
    def target(self, example: Example, alpha: ArrayLike = 0) -> Array:
        """What the learner is told, as `example.target`. It must not read `example.h`.

        If the inputs have several clusters, the default is the cluster's label.
        """
        if not has_target(self):
            raise TypeError(f"sample needs {type(self).__name__} to define target(example, alpha)")
        return example.label

    def observables(self, state: State, alpha: ArrayLike = 0) -> dict[str, Array]:
        """Further quantities, which results offer as attributes."""
        return {}

    @default
    def mean_step(self, state: State, alpha: ArrayLike = 0) -> MeanStep:
        """The mean of `step` over `inputs`, in the form that serves every world and optimiser."""
        return means.solve_mean_step(self, state, alpha)

    @default
    @measure.for_any_state
    def averages(self, state: State, alpha: ArrayLike = 0) -> Averages:
        """The averages of `step` that R and Q need: from `mean_step`, or else from a quadrature.

        A learner may state these in place of `mean_step`. Where a world or an optimiser tracks
        further vectors, a quadrature then helps out at singular states.
        """
        if keeps_default(self, "mean_step") or closed_form(self) is None:
            return step_averages.default_averages(self, state, alpha)
        return self.mean_step(state, alpha).averages(state)

    @default
    def mean_loss(self, state: State, alpha: ArrayLike = 0) -> Float[Array, ""]:
        """The mean of `loss` over `inputs`; by default from a quadrature."""
        return step_averages.default_mean_loss(self, state, alpha)

    @default
    def step_nodes(self, state: State, alpha: ArrayLike = 0) -> Nodes:
        """Weighted examples that give the covariance of a step, for `fluctuations`."""
        return step_averages.default_nodes(self, state, alpha)

    def traits(self) -> Traits:
        """Facts about the learner that its methods do not show, such as a classifier's labels."""
        return Traits()

    def borders(self, state: State) -> list[Any]:
        """Where `step` jumps or has a kink, for each entry of h, of b and, if wanted, of the noise.

        Each is a number, a list of numbers, or a function that gives those from earlier entries.
        """
        return [0.0] * sum(self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        """(K, M): the numbers of students and of teachers."""
        K, M = self.start().R.shape
        return K, M

    def flow(self, state: State, alpha: ArrayLike = 0) -> State:
        """The state's derivative in α for N → ∞, which follows from `step`."""
        return public_flow(self, state, alpha)

    def measure(self, state: State, alpha: ArrayLike = 0) -> dict[str, Any]:
        """What a result holds of a state, such as its "error" and "observables" over all tasks."""
        check_fits("state", state, layout_of(self))
        return measure.measure(self, state, alpha)
