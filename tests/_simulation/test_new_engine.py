"""An engine that states only what `AbstractEngine` asks for serves every way to simulate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift._core.bands import Tracked
from jaxdrift._core.flow import flow
from jaxdrift._results.carries import Overlaps
from jaxdrift._simulation.engine import AbstractEngine
from jaxdrift._simulation.limits import ENGINES


class EulerEngine(AbstractEngine[Overlaps, Overlaps]):
    """Takes the mean step of each example, and so has no noise."""

    name = "euler"
    follows_flow = True
    why_no_derivatives = "engine='euler' is only an example"

    def factor(self, model, start):
        return Overlaps(start.R, start.Q - start.R @ start.R.mT, start.extras)

    def realise(self, model, keys, factors):
        return factors

    def state(self, carry):
        return Tracked.of(carry.R, carry.S + carry.R @ carry.R.mT, carry.extras)

    def advance(self, model, keys, carry, first, last):
        def step(example, states):
            alpha = self.alpha(example)
            slopes = jax.vmap(lambda state: flow(model.at(alpha), state, alpha))(states)
            return jax.tree.map(lambda x, slope: x + self.per_example * slope, states, slopes)

        return self.factor(model, self.loop(first, last, step, self.state(carry)))

    def turn(self, keys, carry, move):
        R = (1 + move.own) * carry.R
        return Overlaps(R, carry.S + carry.R @ carry.R.mT - R @ R.mT, carry.extras)

    def narrowest(self, model):
        return 1

    def cost(self, model):
        return 100

    def footprint(self, model):
        return 1000


@pytest.mark.slow
def test_a_new_engine_needs_only_its_line_in_the_table(monkeypatch, tmp_path):
    monkeypatch.setitem(ENGINES, EulerEngine.name, EulerEngine)
    model = jd.SCM(0.5, delta=0.05, K=1, M=1, activation="linear", switches=[jd.Switch(1.5, 0.5)])

    def errors(eta):
        return jd.simulate(model.replace(eta=eta), [1, 2], N=1000, engine="euler").error[0]

    np.testing.assert_allclose(errors(0.5), jd.integrate(model, [1, 2]).error, rtol=1e-3)
    np.testing.assert_allclose(jax.jit(errors)(0.5), errors(0.5), rtol=1e-12)
    jd.save(jd.simulate(model, [1], N=1000, engine="euler"), tmp_path / "runs.nc")
    later = jd.simulate(model, [2], N=1000, start=jd.load(tmp_path / "runs.nc"))
    np.testing.assert_allclose(later.error[0, 0], errors(0.5)[1], rtol=1e-12)
    with pytest.raises(TypeError, match="only an example"):
        jax.grad(lambda eta: jnp.sum(errors(eta)))(0.5)
