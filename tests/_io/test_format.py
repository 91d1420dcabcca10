"""The names in a saved file, and the migrations from earlier ones."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import xarray
from helpers import STORED

import jaxdrift as jd
from jaxdrift._core.fields import stored_fields
from jaxdrift._results import kinds
from jaxdrift._results.carries import TAIL_SUMS
from jaxdrift._results.codec import decode, encode
from jaxdrift._results.migrations import migrate

FILES = sorted(STORED.glob("*/*.nc"))


def description(file):
    with xarray.open_dataset(file) as data:
        return json.loads(data.attrs.get("jaxdrift_result") or data.attrs["jaxdrift_sweep"])


def test_the_present_format_keeps_its_names():
    """Once a format is released, a name in its list changes only with the format's number."""
    lines = Path(__file__).with_name(f"format_{kinds.FORMAT}.txt").read_text().splitlines()
    pinned = {name: fields.split() for name, fields in (line.split(":") for line in lines)}
    assert {name: sorted(kind.attributes) for name, kind in kinds.by_name().items()} == pinned
    assert TAIL_SUMS == ("scale", "means", "sizes", "squares", "fourths")


def test_the_table_leaves_out_no_field_and_gives_none_a_private_name():
    for kind in kinds.by_name().values():
        is_module = dataclasses.is_dataclass(kind.cls)
        fields = (
            {field.name for field in stored_fields(kind.cls)}
            if is_module
            else set(kind.cls._fields)
        )
        assert {path.split(".")[0] for path in kind.attributes.values()} == fields
        assert not any(name.startswith("_") for name in kind.attributes), kind.name


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_every_stored_file_opens_and_is_saved_in_the_present_format(file, tmp_path):
    migrated = migrate(description(file))
    assert migrate(migrated) == migrated
    jd.save(old := jd.load(file), again := tmp_path / "again.nc")
    assert xarray.load_dataset(again).jaxdrift_format == kinds.FORMAT
    assert migrate(description(again)) == description(again)
    assert encode(jd.load_model(again)) == encode(jd.load_model(file))
    if not isinstance(old, xarray.Dataset):
        assert encode(jd.load(again)) == encode(old)


def test_a_users_keys_are_not_migrated():
    keywords = {"type": "StateAt", "_T": 1, "resume": {"_given_x": 2}}
    assert decode(migrate(encode(keywords)), {}.get) == keywords


def test_a_state_gets_the_teachers_overlaps_that_its_hidden_ones_imply():
    state = jd.load(STORED / "results-2" / "curve.nc").final
    found = decode(encode(state), {}.get)
    assert not np.allclose(state.T, np.eye(len(state.T)))
    np.testing.assert_array_equal(found.T, state.T)


def test_leaps_of_format_3_begin_anew_from_their_last_state():
    runs = jd.load(STORED / "release-0.3.0" / "leaps.nc")
    leaps = runs.carry
    np.testing.assert_array_equal(leaps.anchor.bands.R[..., 0], runs.R[:, -1])
    np.testing.assert_array_equal(leaps.position, np.full(len(runs.R), -1))
