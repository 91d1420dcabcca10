"""Release 0.1.0's seeds give the same runs, and its checkpoints lead to the right result."""

import shutil
from pathlib import Path
from unittest.mock import patch

import jax
import pytest
import xarray
from helpers import STORED, computed_anew
from released import PLAIN, RESULTS, STUDIES, simulate

import jaxdrift as jd
from jaxdrift._jobs.checkpoint import FORMAT, Checkpoint, connected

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
    assert pieces(tmp_path / "runs")


def test_a_call_whose_schedule_reads_the_traced_number_is_not(tmp_path):
    def error(eta):
        model = PLAIN.replace(eta=lambda alpha: eta / (1 + alpha))
        return simulate(model, checkpoint=tmp_path / "runs").error.mean()

    with pytest.raises(TypeError, match="checkpoint cannot be used"):
        jax.grad(error)(1.0)


def pieces(path):
    with connected(Path(path)) as checkpoint:
        return {key: checkpoint.get(key) for key in checkpoint.keys() if key != "study"}  # noqa: SIM118


def assert_resumes(study, path):
    """It gives the unbroken result, and does so from the saved numbers."""
    expected = study()
    assert_same(study(checkpoint=path), expected)
    with connected(Path(path)) as checkpoint:
        assert checkpoint.format == FORMAT
        for key, arrays in pieces(path).items():
            checkpoint.put(key, [x * (1 + 1e-9) if x.dtype.kind == "f" else x for x in arrays])
    with pytest.raises(AssertionError):
        assert_same(study(checkpoint=path), expected)


# Sweeps have another version of the numbers by now, and the others have kept theirs.
SWEEPS = [name for name in STUDIES if name.startswith("sweep")]


@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize("name", SWEEPS)
def test_a_released_sweep_is_computed_anew_and_its_file_is_kept(name, state, tmp_path):
    found = computed_anew(STUDIES[name], DATA / f"{name}.{state}", tmp_path)
    assert_same(found, STUDIES[name]())


@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize("name", [name for name in STUDIES if name not in SWEEPS])
def test_a_released_checkpoint_resumes(name, state, tmp_path):
    path = shutil.copy(DATA / f"{name}.{state}", tmp_path)
    with patch.object(Checkpoint, "put", autospec=True, side_effect=Checkpoint.put) as put:
        STUDIES[name](checkpoint=path)
    assert any(call.args[0].path for call in put.call_args_list) == (state == "unfinished")
    assert pieces(path).keys() >= pieces(DATA / f"{name}.{state}").keys()
    assert_resumes(STUDIES[name], path)


def test_a_checkpoint_written_under_numpy_2_0_resumes(tmp_path):
    path = shutil.copy(DATA / "runs.numpy-2.0", tmp_path)
    assert_same(STUDIES["runs"](checkpoint=path), STUDIES["runs"]())


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("runs", lambda **file: simulate(PLAIN, runs=300, seed=8, **file)),
        ("runs", lambda **file: simulate(PLAIN, runs=299, **file)),
        ("runs", lambda **file: simulate(PLAIN, runs=300, alphas=[0, 1, 4], **file)),
        ("runs", lambda **file: simulate(PLAIN.replace(delta=0.2001), runs=300, **file)),
        ("runs", STUDIES["moments"]),
        ("moments", lambda **file: simulate(PLAIN, runs=299, keep_runs=False, **file)),
        ("starts", STUDIES["runs"]),
        ("sweep-traced", STUDIES["runs"]),
    ],
)
def test_a_released_checkpoint_of_another_study_is_refused_and_left_alone(name, other, tmp_path):
    path = Path(shutil.copy(DATA / f"{name}.finished", tmp_path))
    with pytest.raises(ValueError, match="another study"):
        other(checkpoint=path)
    assert path.read_bytes() == (DATA / path.name).read_bytes()


@pytest.mark.parametrize(
    "file", sorted(DATA.parent.glob("checkpoint-1/*.unfinished")), ids=lambda x: x.name
)
def test_a_checkpoint_of_format_1_leads_to_the_unbroken_result(file, tmp_path):
    study = STUDIES[file.stem]
    if file.stem in SWEEPS:
        assert_same(computed_anew(study, file, tmp_path), study())
    else:
        assert_resumes(study, shutil.copy(file, tmp_path))
