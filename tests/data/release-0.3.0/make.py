"""How the files beside this one were made, with jaxdrift at 7b8ae79. Never remake them.

PYTHONPATH=tests python tests/data/release-0.3.0/make.py

They are from NumPy 2.5.5, JAX 0.12.2 and Optax 0.2.9. tuned.toml was not generated: it is an
experiment file that the release accepted.
"""

import contextlib
import itertools
from pathlib import Path
from unittest.mock import patch

import pandas
import stored_3 as stored
from typer.testing import CliRunner

import jaxdrift as jd
from jaxdrift._cli import app
from jaxdrift._jobs import cells, devices, tile, tiles
from jaxdrift._jobs.checkpoint import Checkpoint

HERE = Path(__file__).parent
# The length of a segment, and after how many writes an unfinished study was stopped.
STOPS = {
    "leaps": (1e4, 3),
    "rmsprop": (1e4, 3),
    "optax": (1e4, 3),
    "sweep-integrate": (1e4, 3),
    "sweep-replay": (1e4, 2),
}


def stopping_after(writes):
    put, count = Checkpoint.put, itertools.count()

    def counted(self, key, arrays):
        if self and next(count) >= writes:
            raise KeyboardInterrupt
        put(self, key, arrays)

    return patch.object(Checkpoint, "put", counted)


for kind in "lvq", "stream":
    (HERE / f"{kind}.toml").write_text(CliRunner().invoke(app, ["init", kind]).stdout, "utf-8")
table = pandas.DataFrame(stored.X[:12].round(3), columns=list("abcde"))
table["label"] = (stored.NUMBERS[:12] > 0).astype(int)
table.to_csv(HERE / "stream.csv", index=False)

for name, call in stored.RESULTS.items():
    jd.save(call(), HERE / f"{name}.nc")

# Small pieces, so that a study can be stopped half-way.
devices.threads = lambda: 1
tiles._CHECKPOINT_SECONDS = cells._CHUNK_SECONDS = 0
for name, call in stored.STUDIES.items():
    tile._SEGMENT_NANOSECONDS, writes = STOPS[name]
    with stopping_after(writes), contextlib.suppress(KeyboardInterrupt):
        call(checkpoint=HERE / f"{name}.unfinished")
stored.STUDIES["leaps"](checkpoint=HERE / "leaps.finished")
