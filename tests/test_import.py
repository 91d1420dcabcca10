import os
import subprocess
import sys

import pytest


def run(code, **environment):
    clean = {name: value for name, value in os.environ.items() if name != "JAX_ENABLE_X64"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=clean | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_import_turns_on_float64_and_does_nothing_else():
    run("""
import sys, jax, jaxdrift as jd
[getattr(jd, name) for name in jd.__all__ if name != "plot"]
assert jax.config.jax_enable_x64
assert not {"matplotlib", "xarray", "pandas", "rich"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
assert len(jax.devices("cpu")) == 3
""")


@pytest.mark.slow
def test_without_float64_the_theory_refuses_and_float32_runs_work():
    code = """
import jaxdrift as jd
model = jd.LVQ(1, delta=1)
print(jd.simulate(model, [5], N=10, runs=4096, dtype="float32").Q[:, 0, 0, 0].mean())
try:
    jd.asymptote(model)
except ValueError as error:
    print(error)
"""
    mean, message = run(code, JAX_ENABLE_X64="0").splitlines()
    assert abs(float(mean) - 2.1515) < 4.5 * 1.134 / 64
    assert "needs float64" in message
