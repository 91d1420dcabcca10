"""The check of a device passes only if it has compared numbers, and they agree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

pytestmark = pytest.mark.slow


def check(*options, fault=""):
    """Runs the command. The code in `fault` acts on the device's process, and not on the CPU's."""
    code = f"import sys; sys.path.append({str(BENCHMARKS)!r}); import device\n{fault}\n"
    command = [sys.executable, "-c", code + "sys.exit(device.main())", *map(str, options)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_without_an_accelerator_it_says_so_and_fails():
    done = check()
    assert done.returncode == 2
    assert "no accelerator, so nothing was checked" in done.stderr


def times(factor):
    return f"""
import device_cases
right = device_cases.runs_of
device_cases.runs_of = lambda *args: (x := right(*args)) | {{"Q": x["Q"] * float("{factor}")}}
"""


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (times(1 + 1e-7), "DIFFERS in Q"),
        (times("nan"), "DIFFERS in Q"),
        ("device.relative_difference = lambda *_: 1 / 0", "FAILED: ZeroDivisionError"),
        ("device._SECONDS = -1", "NOT RUN: out of time"),
    ],
    ids=["seventh digit", "NaN", "error", "late"],
)
def test_a_fault_of_the_device_fails_it(fault, verdict, tmp_path):
    done = check("--rehearse", "--only", "LVQ1", "--out", tmp_path / "rows.json", fault=fault)
    assert done.returncode == 1, done.stderr
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert row["verdict"] == verdict
