"""Release 0.1.0's seeds give the same runs, and its checkpoints lead to the right result."""

import shutil
from pathlib import Path

import jax
import pytest
import xarray
from helpers import STORED, computed_anew
from released import PLAIN, RESULTS, STUDIES, simulate

import jaxdrift as jd

DATA = STORED / "release-0.1.0"


def assert_same(found, expected, tolerance=1e-10):
    found, expected = (
        x if isinstance(x, xarray.Dataset) else x.to_xarray() for x in (found, expected)
    )
    xarray.testing.assert_allclose(
        found[list(expected.data_vars)], expected, rtol=tolerance, atol=tolerance
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_a_released_program_gives_the_same_numbers(name):
    tolerance = {"float32": 1e-4, "own": 1e-8}.get(name.partition("-")[2], 1e-10)
    if name in ("overlaps-state", "overlaps-random"):
        # Where their scheduled δ is zero, the teachers turn by the root of its rounding error.
        tolerance = 1e-9
    assert_same(RESULTS[name](), jd.load(DATA / f"{name}.nc"), tolerance)


@pytest.mark.slow
def test_a_call_that_is_constant_inside_grad_is_a_plain_one(tmp_path):
    def scaled(x):
        return x * STUDIES["runs"](checkpoint=tmp_path / "runs").error.mean()

    assert jax.grad(scaled)(1.0) == STUDIES["runs"]().error.mean()
    assert (tmp_path / "runs").stat().st_size


def test_a_call_whose_schedule_reads_the_traced_number_is_not(tmp_path):
    def error(eta):
        model = PLAIN.replace(eta=lambda alpha: eta / (1 + alpha))
        return simulate(model, checkpoint=tmp_path / "runs").error.mean()

    with pytest.raises(TypeError, match="checkpoint cannot be used"):
        jax.grad(error)(1.0)


CHECKPOINTS = [*DATA.glob("*finished"), *DATA.glob("*.numpy-*"), *STORED.glob("checkpoint-1/*ed")]


@pytest.mark.parametrize("file", sorted(CHECKPOINTS), ids=lambda x: f"{x.parent.name}/{x.name}")
def test_a_released_checkpoint_is_kept_and_its_call_is_computed_anew(file, tmp_path):
    study = STUDIES[file.name.partition(".")[0]]
    assert_same(computed_anew(study, file, tmp_path), study())


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("runs", lambda **file: simulate(PLAIN, runs=300, seed=8, **file)),
        ("runs", lambda **file: simulate(PLAIN, runs=299, **file)),
        ("runs", lambda **file: simulate(PLAIN, runs=300, alphas=[0, 1, 4], **file)),
        ("runs", lambda **file: simulate(PLAIN.replace(delta=0.2001), runs=300, **file)),
        ("runs", STUDIES["moments"]),
        ("runs", STUDIES["starts"]),
        ("sweep-asymptote", STUDIES["runs"]),
    ],
)
def test_a_released_checkpoint_of_another_call_is_refused_and_left_alone(name, other, tmp_path):
    """Files of release 0.1.0 name no call, so these are of format 1."""
    file = STORED / "checkpoint-1" / f"{name}.unfinished"
    path = Path(shutil.copy(file, tmp_path))
    with pytest.raises(ValueError, match="another call"):
        other(checkpoint=path)
    assert path.read_bytes() == file.read_bytes()
