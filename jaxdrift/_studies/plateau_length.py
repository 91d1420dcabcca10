"""How long a plateau lasts at finite N, from two engines and from the law of its growth."""

import numpy as np
import scipy.stats
import xarray
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Study, claim

_MODEL, _RUNS, _THRESHOLD = jd.SCM(eta=0.5, delta=0.005), 512, 0.3
_ALPHAS = np.linspace(0, 900, 181)
_SIZES = {
    "overlaps": [10**2, 10**3, 3 * 10**3],
    "diffusion": [10**3, 3 * 10**3, *(10**n for n in range(4, 9))],
}


def _escapes(start: jd.State, engine: str, N: int) -> xarray.DataArray:
    runs = jd.simulate(_MODEL, _ALPHAS, N=N, runs=_RUNS, engine=engine, start=start, seed=N)
    return xarray.DataArray(np.asarray(runs.escape_time(_THRESHOLD)), dims="run").expand_dims(N=[N])


def _law(times: np.ndarray, mean: float, rate: float) -> np.ndarray:
    """The share of runs that have escaped, if a Gaussian amplitude grows at that rate."""
    log_amplitude = -rate * (times - mean) - (np.euler_gamma + np.log(2)) / 2
    return 2 * scipy.stats.norm.sf(np.exp(log_amplitude))


def plateau_length() -> Study:
    # The runs start on the plateau, so that noise alone ends it, at one rate from the first.
    plateau = jd.plateau(_MODEL)
    rate, start = float(plateau.escape_rate), jd.State(plateau.R, plateau.Q)
    times = {
        engine: xarray.concat([_escapes(start, engine, N) for N in sizes], "N")
        for engine, sizes in _SIZES.items()
    }
    large = times["diffusion"]
    slope, deviation = 1 / (2 * rate), np.pi / (8**0.5 * rate)
    offset = float((large.mean("run") - slope * np.log(large.N)).mean())

    def draw(left: Axes, middle: Axes, right: Axes) -> None:
        grid, sizes = np.linspace(0, 750, 301), np.array([10**2, 10**8])
        for number, N in enumerate(10 ** np.arange(2, 9, 2)):
            found = times["diffusion" if _SIZES["overlaps"][0] < N else "overlaps"].sel(N=N)
            left.ecdf(found, color=f"C{number}", label=f"$N = 10^{2 + 2 * number}$")
            left.plot(grid, _law(grid, offset + slope * np.log(N), rate), "k:", linewidth=1)
        left.set(xlabel=r"$\alpha$", ylabel="share of the runs that have escaped", xlim=(0, 750))
        middle.plot(
            sizes, offset + slope * np.log(sizes), "k:", label=r"$\ln N / 2\lambda$ + const"
        )
        right.axhline(deviation, color="k", linestyle=":", label=r"$\pi / \sqrt{8} \lambda$")
        for (engine, found), marker in zip(times.items(), "xo", strict=True):
            for ax, values in (middle, found.mean("run")), (right, found.std("run")):
                ax.semilogx(found.N, values, marker, markerfacecolor="none", label=engine)
        middle.set(xlabel="$N$", ylabel="mean escape time")
        right.set(xlabel="$N$", ylabel="its deviation", ylim=(0, 1.5 * deviation))
        for ax in left, middle, right:
            ax.legend(loc="lower right")

    exact, leaps = xarray.align(*times.values())
    apart = abs(exact.mean("run") - leaps.mean("run"))
    apart /= np.sqrt((exact.var("run") + leaps.var("run")) / _RUNS)
    fitted, spread = np.polyfit(np.log(large.N), large.mean("run"), 1)[0], large.std("run").mean()
    claims = [
        claim(
            "The mean escape time grows like ln N/2λ",
            f"by {fitted:.1f} for each e-fold of N from 10³ to 10⁸, against {slope:.1f}",
            abs(fitted / slope - 1) < 0.05,
        ),
        claim(
            "The deviation of the escape time tends to π/(√8 λ)",
            f"{spread:.1f} over those N, against {deviation:.1f}",
            abs(spread / deviation - 1) < 0.08,
        ),
        claim(
            "Leaps give the exact engine's escape times",
            f"at N = 1000 and 3000 their means are at most {apart.max():.1f} standard errors apart",
            apart.max() < 4,
        ),
    ]
    series = [(engine, found.to_dataset(name="escape_time")) for engine, found in times.items()]
    return Study(series, (1, 3), draw, claims)
