"""`Traits`: the facts about a learner that the verbs cannot read off its methods."""

from typing import NamedTuple

LEAST_POINTS = 1024  # an `order` from here on is a number of quasi-random points


class Quadrature(NamedTuple):
    """A numerical integration within a learner's own formulas, whose resolution is its `order`.

    The verbs repeat their work at a higher order, until that confirms the result.

    >>> jd.SCM(eta=1, activation=jax.numpy.tanh).traits().quadrature.order
    24
    """

    # The order in use: the model's `order`, or the learner's default if that is None.
    order: int
    # The order up to which it is raised, unless the user names one.
    most_affordable: int
    # Whether the order is a number of quasi-random points.
    takes_points: bool = False
    # An optional extra that the default start lacks, if the formulas are exact without it.
    only_with: str | None = None


class Traits(NamedTuple):
    """What a learner's method `traits` returns. The defaults suit any learner.

    The entries depend only on static fields, and name a real field where they need its value.

    >>> jd.Softmax(0.5, clusters=(3, 1)).traits().labels
    (1, 3)
    """

    # A classifier's labels, in rising order.
    labels: tuple[int, ...] | None = None
    # The extras that a state may hold, even if the default start lacks them.
    optional_extras: tuple[str, ...] = ()
    # The fields that hold the rates at which extras are trained.
    extra_rates: tuple[str, ...] = ()
    # The fields that describe only the teachers and the inputs, and so no stream of a user's.
    of_the_world: tuple[str, ...] = ()
    # The fields that hold chances with which the step compares a noise. Runs jump as those change.
    chances: tuple[str, ...] = ()
    # The quadrature within `error`, `mean_step` or the other formulas, unless they are exact.
    quadrature: Quadrature | None = None
    # Whether the loss is convex in the students, so that a replay may as well begin from W = 0.
    learns_from_zero: bool = False
    # Whether the default start has an exact symmetry that runs break, and so the theory must.
    starts_too_symmetric: bool = False
    # Whether only the labels tell the students apart. The start is then too symmetric for a step
    # that ignores them, which is found by trial.
    parted_by_labels: bool = False
    # An explanation, if the model has a flow but no finite-N runs that follow it.
    why_no_runs: str | None = None

    # The rest are shortcuts, which spare the verbs some work. A wrong one would give a wrong
    # number, so they count only for trusted code: see `traits_of`.

    # Whether the flow never treats two students or two teachers alike.
    avoids_saddles: bool = False
    # Whether some combinations of the students neither act on the step nor get any of it. Those
    # make a continuum of fixed points, whose collapse under γ or δ changes nothing else.
    has_idle_directions: bool = False
    # Whether the step and the loss have true derivatives of every order.
    is_smooth: bool = False
    # Whether the mean of `loss` is the error, plus σ²/2 if `target_noise` names a field for σ.
    loss_is_error: bool = False
    target_noise: str | None = None
    # The name of a method that gives the pair of `error` and `observables`, if those share work.
    measures_at_once: str | None = None
