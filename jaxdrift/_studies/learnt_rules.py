"""Learning rules that are themselves learnt: small networks, trained through the asymptote."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import xarray
from jaxtyping import Array, ArrayLike
from matplotlib.axes import Axes
from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.stats import norm

import jaxdrift as jd

from .study import Claim, Study, claim

_DELTAS = 0.01, 0.1
_FIELDS, _GAPS = np.linspace(-1.2, 1.8, 121), np.linspace(-8, 8, 161)
_LVQ = jd.LVQ(eta=1, delta=0.1, gamma=0.5, prior=0.7)
_NAMED = {name: name for name in ("lvq1", "lvq+", "lvq+-", "lfm")} | {"RSLVQ": jd.RSLVQ(1)}


def _network(size: int) -> eqx.nn.MLP:
    """A network with `size` inputs and outputs, eight hidden units and random weights."""
    return eqx.nn.MLP(size, size, 8, 1, jnp.tanh, key=jax.random.key(0))


class Perceptron(jd.AbstractModel):
    """Each step adds input × label, weighted by a learnt function of field × label."""

    network: eqx.nn.MLP = eqx.field(kw_only=True)

    def modulation(self, x: Array) -> Array:
        return jax.nn.softplus(self.network(x))

    def start(self) -> jd.State:
        return jd.State([[0.5]], [[1]])

    def step(self, example: jd.Example, state: jd.State, alpha: ArrayLike = 0) -> jd.Step:
        label = jnp.sign(example.b)
        return jd.Step(a=label * self.modulation(label * example.h))

    def error(self, state: jd.State, alpha: ArrayLike = 0) -> Array:
        return jnp.arccos(state.R[0, 0] / jnp.sqrt(state.Q[0, 0])) / jnp.pi


class Rule(eqx.Module):
    network: eqx.nn.MLP

    def __call__(self, gap: Array, label: Array) -> Array:
        return self.network(jnp.stack([gap / 4, 2.0 * label - 1]))


def best_modulation(x: float | np.ndarray, error: float) -> Any:
    """Kinouchi and Caticha's optimal weight of an example, for a unit student with that error."""
    width = np.tan(np.pi * error)
    return width * np.exp(norm.logpdf(x / width) - norm.logcdf(x / width))


def least_error(drift: str, delta: float) -> float:
    """The error at which the best modulation F gains as much overlap, ρ⟨F²⟩/2, as drift takes."""

    def excess(error: float) -> float:
        width = np.tan(np.pi * error)

        def gain(z: float) -> float:
            return (
                width * norm.pdf(width * z) * norm.cdf(z) * best_modulation(width * z, error) ** 2
            )

        return quad(gain, -12, 12)[0] - delta * (width if drift == "adversarial" else 1)

    return float(brentq(excess, 1e-3, 0.45, xtol=1e-12))  # pyright: ignore[reportArgumentType]


class _Part(NamedTuple):
    series: list[tuple[str, xarray.Dataset]]
    claims: list[Claim]


def _perceptrons(drift: str) -> _Part:
    part = _Part([], [])
    for delta in _DELTAS:
        world = {"delta": delta, "drift": drift}
        model = Perceptron(1, **world, optimizer=jd.Spherical(), network=_network(1))
        best, least = jd.optimize(model, "network"), least_error(drift, delta)
        learnt: Any = best.model
        columns = {
            "learnt": jax.vmap(learnt.modulation)(_FIELDS[:, None])[:, 0],
            "best": best_modulation(_FIELDS, least),
        }
        labels = world | {"field": _FIELDS, "error": float(best.value), "least_error": least}
        data = xarray.Dataset({k: ("field", x) for k, x in columns.items()}, labels)
        part.series.append(("perceptron", data))
        part.claims.append(
            claim(
                f"A learnt rule is within 0.1% of the best perceptron ({drift} drift, δ = {delta})",
                f"from {best.history.value[0]:.4f} to {best.value:.8f}; the best is {least:.8f}",
                abs(best.value / least - 1) < 1e-3,
            )
        )
    return part


def _lvq() -> _Part:
    learnt = jd.optimize(_LVQ.replace(rule=Rule(_network(2))), ("rule", "gamma"))
    f = jax.vmap(jax.vmap(learnt.params["rule"], (0, None)), (None, 0))(_GAPS, np.arange(2))
    axes = {"label": [0, 1], "gap": _GAPS, "prototype": [0, 1]}
    rule = xarray.Dataset({"f": (tuple(axes), f)}, axes | {"gamma": float(learnt.params["gamma"])})
    return _Part([("rule", rule), ("lvq", _try_rule("learnt", learnt))], [])


def _named_rules() -> _Part:
    # At γ = 0 some rules have a continuum of fixed points, and no derivative in γ.
    bounds = {"eta": (1e-2, 10), "gamma": (1e-4, 10)}
    each = {
        name: jd.optimize(_LVQ.replace(rule=rule), bounds=bounds) for name, rule in _NAMED.items()
    }
    name = min(each, key=lambda name: float(each[name].value))
    return _Part([("lvq", _try_rule(name, each[name]))], [])


def _try_rule(name: str, best: jd.Optimum) -> xarray.Dataset:
    """The asymptote's error, and the mean of runs from the default start once they have settled."""
    runs = jd.simulate(best.model, np.linspace(0, 150, 31), N=4000, runs=64)
    errors = np.asarray(runs.error)
    settled = errors[:, 11:].mean(axis=1)
    return xarray.Dataset(
        {"runs": ("alpha", errors.mean(axis=0)), "runs_std": ("alpha", errors.std(axis=0, ddof=1))},
        {"alpha": runs.alpha, "rule": name, "error": float(best.value)}
        | {"settled": settled.mean(), "settled_sem": settled.std(ddof=1) / len(settled) ** 0.5},
    )


def learnt_rules() -> Study:
    # Nearly all of the time is compilation, which threads can share out.
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(_named_rules), pool.submit(_lvq)]
        jobs += [pool.submit(_perceptrons, drift) for drift in ("random", "adversarial")]
    series = [each for job in jobs for each in job.result().series]
    claims = [each for job in jobs for each in job.result().claims]
    (named, learnt), (rule,), perceptrons = (
        [data for name, data in series if name == kind] for kind in ("lvq", "rule", "perceptron")
    )
    claims.append(
        claim(
            "A learnt LVQ rule beats the best named one, each at its best rates",
            f"{learnt.error.item():.5f} against {named.error.item():.5f} for {named.rule.item()}",
            learnt.error < named.error,
        )
    )
    claims += [
        claim(
            f"Runs at N = 4000 confirm the error of {data.rule.item()}",
            f"{data.settled.item():.5f} ± {data.settled_sem.item():.5f}",
            abs(data.settled - data.error) < 4 * data.settled_sem,
        )
        for data in (learnt, named)
    ]

    def draw(*axes: Axes) -> None:
        for i, data in enumerate(perceptrons):
            ax, colour = axes[i // 2], f"C{i % 2}"
            label = rf"$\delta$ = {data.delta.item()}"
            ax.plot(data.field, data.best, color=colour, label=f"best, {label}")
            ax.plot(data.field[::5], data.learnt[::5], "o", color=colour, ms=4, label="learnt")
            ax.set(title=f"perceptron, {data.drift.item()} drift", xlabel="field × label")
            ax.set(ylabel="weight of the example")
            ax.legend(fontsize="small")
        for label, k in np.ndindex(2, 2):
            f, line = rule.f.sel(label=label, prototype=k), "-" if k == label else "--"
            axes[2].plot(rule.gap, f, f"C{k}{line}", label=f"prototype {k}, label {label}")
        axes[2].axhline(0, color="grey", linewidth=0.5)
        axes[2].set(title="LVQ, the learnt rule", xlabel="gap $d_1 - d_2$", ylabel="$f$")
        axes[2].legend(fontsize="small", loc=(0.5, 0.58))
        for colour, data in zip(("C2", "C3"), (learnt, named), strict=True):
            later = data.isel(alpha=slice(1, None))
            style = {"fmt": "o", "color": colour, "ms": 3, "label": data.rule.item()}
            axes[3].errorbar(later.alpha, later.runs, later.runs_std, **style)
            axes[3].axhline(data.error.item(), color=colour, linewidth=1)
        axes[3].set(title="LVQ, runs and asymptote", xlabel=r"$\alpha$", ylabel=r"$\epsilon_g$")
        axes[3].legend(fontsize="small")

    return Study(series, (2, 2), draw, claims)
