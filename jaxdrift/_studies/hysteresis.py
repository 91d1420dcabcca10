"""How the end state changes with the drift, and the hysteresis that runs show from K = 3 on."""

import numpy as np
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Claim, Study, claim

_ETA, _N, _RUNS = 0.5, 10**6, 16
_RANGES = {2: (0.02, 0.034), 3: (0.0175, 0.0197), 4: (0.011, 0.0155)}
# The drift rises and then falls through this many values. Near a transition the state relaxes
# over thousands of units of α, so the runs stay at each value for this long.
_VALUES, _STAY = 12, 6000
_SPECIALISED = 0.05  # a specialisation that is far above the runs' noise


def _loop(model: jd.SCM, between: tuple[float, float]) -> xarray.Dataset:
    """The runs' specialisation at the end of each stay, as δ goes up and comes down again."""
    rising = np.linspace(*between, _VALUES + 2)[1:-1]
    deltas = np.append(rising, rising[::-1])
    ends = _STAY * np.arange(1, len(deltas) + 1)
    start = jd.asymptote(model.replace(delta=deltas[0]))
    ramped = model.replace(delta=jd.schedules.steps(ends[:-1], deltas))
    runs = jd.simulate(ramped, ends - 1, N=_N, runs=_RUNS, engine="diffusion", start=start.state)
    up, down = np.asarray(runs.specialization).reshape(_RUNS, 2, -1).swapaxes(0, 1)
    each = xarray.DataArray(
        [up, down[:, ::-1]],
        dims=("way", "run", "delta"),
        coords={"way": ["rising", "falling"], "delta": rising, "K": model.K, "N": _N},
    )
    return xarray.Dataset({"specialization": each.mean("run"), "deviation": each.std("run")})


def _changes(diagram: jd.Branches) -> list[jd.Bifurcation]:
    """The bifurcations at which a stable state begins or ends."""
    return [point for point in diagram.bifurcations if point.point.stable]


def _claim_of_kind(K: int, diagram: jd.Branches) -> Claim:
    found = ", ".join(f"{x.kind} at δ = {x.value:.6f}" for x in _changes(diagram))
    kinds = [point.kind for point in _changes(diagram)]
    if K == 2:
        return claim("Two students specialise continuously", found, kinds == ["pitchfork"])
    return claim(f"With K = {K} two states are stable", found, kinds == ["transcritical", "fold"])


def _claim_of_memory(diagram: jd.Branches, loop: xarray.Dataset) -> Claim:
    first, *_, last = _changes(diagram)
    inside = loop.specialization.sel(delta=slice(first.value, last.value))
    up, down = (inside.sel(way=way).values for way in ("rising", "falling"))
    return claim(
        f"Between those borders, runs with K = {loop.K.item()} keep the state that they came from",
        f"a specialisation of {up.min():.2f} or more as δ rises, and {down.max():.3f} or less as "
        "it falls",
        np.all(up > _SPECIALISED),
        np.all(down < _SPECIALISED),
    )


def bifurcations() -> Study:
    models = {K: jd.SCM(_ETA, K=K, M=K) for K in _RANGES}
    diagrams = {K: jd.branches(model, "delta", _RANGES[K]) for K, model in models.items()}
    loops = {K: _loop(model, _RANGES[K]) for K, model in models.items()}
    lvq = jd.branches(jd.LVQ(1, delta=0.1), "prior", (0.1, 0.9))

    def draw(*axes: Axes) -> None:
        for ax, (K, diagram) in zip(axes, diagrams.items(), strict=False):
            for way, marker in ("rising", ">"), ("falling", "<"):
                runs = loops[K].sel(way=way)
                ax.errorbar(
                    runs.delta,
                    runs.specialization,
                    runs.deviation,
                    fmt=marker,
                    color="0.35",
                    markerfacecolor="white" if way == "falling" else None,
                    label=rf"runs, $\delta$ {way}",
                )
            jd.plot.branches(diagram, "specialization", ax=ax)
            ax.locator_params(axis="x", nbins=5)
            ax.set_title(f"erf, $K = M$ = {K}")
        jd.plot.branches(lvq, lambda x: x.Q.diagonal(0, -2, -1), ax=axes[3])
        axes[3].set(title="LVQ1", yscale="log", ylabel="$Q_{11}$ and $Q_{22}$", ylim=(0.3, 1e3))

    kept = ["branch", "error", "specialization", "stable", "bifurcation", "end"]
    series = [(f"K = {K}", x.to_xarray()[kept]) for K, x in diagrams.items()]
    series += [("LVQ1", lvq.to_xarray()[kept]), *(("runs", x) for x in loops.values())]
    claims = [_claim_of_kind(K, diagram) for K, diagram in diagrams.items()]
    claims += [_claim_of_memory(diagrams[K], loops[K]) for K in (3, 4)]
    return Study(series, (2, 2), draw, claims)
