"""How the files beside this one were made, with jaxdrift at 3c23dd5. Never remake them.

PYTHONPATH=tests python tests/data/release-0.1.0/make.py

runs.numpy-2.0 is runs.unfinished as it comes out under NumPy 2.0.0 and JAX 0.10.0. The others are
from NumPy 2.5.5 and JAX 0.12.2.
"""

import contextlib
import itertools
from pathlib import Path
from unittest.mock import patch

import released
from jaxdrift._simulation.checkpoint import Checkpoint

import jaxdrift as jd
from jaxdrift._simulation import devices, tiles

HERE = Path(__file__).parent
# After how many writes an unfinished study was stopped.
WRITES = {"runs": 7, "moments": 7, "starts": 7, "sweep-untraceable": 9}
WRITES |= {"sweep-simulate": 2, "sweep-mean": 2}


def stopping_after(writes):
    put, count = Checkpoint.put, itertools.count()

    def counted(self, key, arrays):
        if self and next(count) >= writes:
            raise KeyboardInterrupt
        put(self, key, arrays)

    return patch.object(Checkpoint, "put", counted)


for name, call in released.RESULTS.items():
    jd.save(call(), HERE / f"{name}.nc")

devices.threads = lambda: 1
tiles._CHECKPOINT_SECONDS = 0
for name, call in released.STUDIES.items():
    tiles._SEGMENT_NANOSECONDS = {"weights": 1.1e5, "own": 1.2e4}.get(name, 3.7e5)
    call(checkpoint=HERE / f"{name}.finished")
    writes = WRITES.get(name, 3 if name.startswith("sweep") else 4)
    with stopping_after(writes), contextlib.suppress(KeyboardInterrupt):
        call(checkpoint=HERE / f"{name}.unfinished")
