"""Release 0.1.0's seeds give the same runs, and its checkpoints resume."""

import shutil
from pathlib import Path

import pytest
import xarray
from released import RESULTS, STUDIES

import jaxdrift as jd

DATA = Path(__file__).with_name("data") / "release-0.1.0"


def assert_same(found, expected, tolerance=1e-10):
    found, expected = (
        x if isinstance(x, xarray.Dataset) else x.to_xarray() for x in (found, expected)
    )
    xarray.testing.assert_allclose(
        found[list(expected.data_vars)], expected, rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("name", RESULTS)
def test_a_released_program_gives_the_same_numbers(name):
    tolerance = {"float32": 1e-4, "own": 1e-8}.get(name.partition("-")[2], 1e-10)
    assert_same(RESULTS[name](), jd.load(DATA / f"{name}.nc"), tolerance)


@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize("name", STUDIES)
def test_a_released_checkpoint_resumes(name, state, tmp_path):
    path = shutil.copy(DATA / f"{name}.{state}", tmp_path)
    assert_same(STUDIES[name](checkpoint=path), STUDIES[name]())
