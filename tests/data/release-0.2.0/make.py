"""How the files beside this one were made, with jaxdrift at 4b5c53f. Never remake them.

PYTHONPATH=tests python tests/data/release-0.2.0/make.py

They are from NumPy 2.5.5, JAX 0.12.2 and xarray 2026.12.0. world.toml was not generated: it is an
experiment file that the release accepted.
"""

import contextlib
import itertools
from pathlib import Path
from unittest.mock import patch

import stored
from jaxdrift._checkpoints.store import Checkpoint
from typer.testing import CliRunner

import jaxdrift as jd
from jaxdrift._cli import app
from jaxdrift._simulation import devices, tile, tiles
from jaxdrift._tuning import cells

HERE = Path(__file__).parent
# After how many writes an unfinished study was stopped.
WRITES = {"world": 4, "sweep-integrate": 3, "sweep-rates": 3}


def stopping_after(writes):
    put, count = Checkpoint.put, itertools.count()

    def counted(self, key, arrays):
        if self and next(count) >= writes:
            raise KeyboardInterrupt
        put(self, key, arrays)

    return patch.object(Checkpoint, "put", counted)


for kind in "lvq", "prototypes", "scm":
    (HERE / f"{kind}.toml").write_text(CliRunner().invoke(app, ["init", kind]).stdout, "utf-8")

for name, call in stored.RESULTS.items():
    jd.save(call(), HERE / f"{name}.nc")

# Small pieces, so that a study can be stopped half-way.
devices.threads = lambda: 1
tiles._CHECKPOINT_SECONDS = cells._CHUNK_SECONDS = 0
tile._SEGMENT_NANOSECONDS = 3.7e5
stored.STUDIES["world"](checkpoint=HERE / "world.finished")
for name, call in stored.STUDIES.items():
    with stopping_after(WRITES[name]), contextlib.suppress(KeyboardInterrupt):
        call(checkpoint=HERE / f"{name}.unfinished")
