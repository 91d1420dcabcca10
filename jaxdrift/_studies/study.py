"""What a study hands back, and the pieces that several studies use."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas
import xarray
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

import jaxdrift as jd


class Claim(NamedTuple):
    """A statement of the sources, beside what has been computed."""

    claim: str
    computed: str
    verdict: str


def claim(statement: str, computed: str, *parts: ArrayLike) -> Claim:
    """The verdict follows from whether each of the statement's parts holds."""
    verdict = "holds" if all(parts) else "holds in part" if any(parts) else "does not hold"
    return Claim(statement, computed, verdict)


class Study(NamedTuple):
    """A study's numbers and claims. Drawing is separate, as only one thread at a time may draw."""

    # The numbers of each series, with its fields as coordinates.
    series: list[tuple[str, xarray.Dataset]]
    panels: tuple[int, int]
    draw: Callable[..., None]  # takes the panels' axes
    claims: list[Claim]

    def save(self, stem: Path) -> None:
        """Writes STEM.csv, with a row for each point, STEM.png and STEM.pdf."""
        tables = [
            data.to_dataframe().reset_index().assign(series=name) for name, data in self.series
        ]
        table = pandas.concat(tables)
        table.insert(0, "series", table.pop("series"))
        table.to_csv(stem.with_suffix(".csv"), index=False)
        rows, columns = self.panels
        figure = Figure(figsize=(4.8 * columns, 3.7 * rows), layout="constrained")
        self.draw(*figure.subplots(rows, columns, squeeze=False).flat)
        figure.savefig(stem.with_suffix(".png"), dpi=130)
        figure.savefig(stem.with_suffix(".pdf"), dpi=200)


def numbers(result: jd.Curve | jd.Runs) -> xarray.Dataset:
    """A curve's error and overlaps, or the mean error of runs and its deviation."""
    data = result.to_xarray()
    if isinstance(result, jd.Runs):
        table = (
            data[["error"]].mean("run", skipna=False).assign_coords(N=result.N, runs=len(data.run))
        )
        if len(data.run) > 1:
            table["error_std"] = data.error.std("run", ddof=1)
    else:
        entries = np.ndindex(result.model.shape)
        table = data[["error"]].assign({f"R_{i + 1}{m + 1}": data.R[:, i, m] for i, m in entries})
    return with_rates(table, result.model)


def with_rates(data: xarray.Dataset, model: jd.AbstractModel, *quantities: str) -> xarray.Dataset:
    """Picks `quantities`, and adds the model's rates as coordinates unless they are axes."""
    fields: dict[str, object] = {
        name: float(getattr(model, name)) for name in ("eta", "delta", "gamma")
    }
    if isinstance(model, jd.SCM):
        fields["activation"] = model.activation
    kept = data[list(quantities)] if quantities else data
    return kept.assign_coords(
        {name: value for name, value in fields.items() if name not in data.coords}
    )


def deviations(theory: jd.Curve, runs: jd.Runs) -> np.ndarray:
    """How far the runs' mean error is from the theory, in standard errors, at each time after 0.

    The runs' times must be among the curve's.
    """
    later = np.asarray(runs.alpha) > 0
    errors = np.asarray(runs.error)[:, later]
    expected = np.interp(runs.alpha[later], theory.alpha, theory.error)
    return abs(errors.mean(axis=0) - expected) / (errors.std(axis=0, ddof=1) / len(errors) ** 0.5)


def agreement(setting: str, z: np.ndarray) -> Claim:
    """A point agrees within 4 standard errors: chance gives 3 now and then among so many points."""
    return claim(
        f"Simulations agree with the theory ({setting})",
        f"median {np.median(z):.1f}, largest {z.max():.1f} standard errors; "
        f"{np.sum(z < 4)} of {z.size} points within 4",
        np.median(z) < 4,
        z.max() < 4,
    )
