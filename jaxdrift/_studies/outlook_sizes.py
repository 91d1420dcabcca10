"""Too few, as many and too many students for two drifting teachers."""

import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

import jaxdrift as jd

from .study import Study, with_rates


def student_size() -> Study:
    activations = {"erf": "erf", "ReLU": "relu", "tanh": jnp.tanh}
    model, over = jd.SCM(eta=0.3), {"K": [1, 2, 3], "delta": np.geomspace(4e-4, 0.1, 9)}
    ends = {
        name: jd.sweep(jd.asymptote, model.replace(activation=activation), over)
        for name, activation in activations.items()
    }

    def draw(*axes: Axes) -> None:
        for (name, grid), top, bottom in zip(ends.items(), axes[:3], axes[3:], strict=True):
            jd.plot.sweep(grid, ax=top, lines=True).set(yscale="log", ylabel=r"$\epsilon_g^\infty$")
            top.set_title(rf"{name}, $M$ = 2, $\eta$ = 0.3")
            jd.plot.sweep(grid, "specialization", ax=bottom, lines=True).set_ylim(-0.05, 1.05)

    series = [
        (
            "asymptote",
            with_rates(grid, model, "error", "specialization", "status").assign_coords(
                activation=name
            ),
        )
        for name, grid in ends.items()
    ]
    return Study(series, (2, 3), draw, [])
