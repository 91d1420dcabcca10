"""How the unfinished checkpoints beside this file were made, in format 1. Never remake them.

PYTHONPATH=tests python tests/data/checkpoint-1/make.py
"""

import contextlib
import itertools
from pathlib import Path
from unittest.mock import patch

from jaxdrift._checkpoints.store import Checkpoint
from released import STUDIES

from jaxdrift._simulation import tile, tiles

# The length of a segment, and after how many writes the study was stopped.
STOPS = {
    "runs": (3.7e5, 7),
    "moments": (3.7e5, 7),
    "own": (1.2e4, 4),
    "sweep-asymptote": (3.7e5, 3),
    "sweep-simulate": (1.2e4, 6),
}
put = Checkpoint.put
tiles._CHECKPOINT_SECONDS = 0
for name, (tile._SEGMENT_NANOSECONDS, writes) in STOPS.items():

    def counted(self, key, arrays, writes=writes, count=itertools.count()):  # noqa: B008
        if self and next(count) >= writes:
            raise KeyboardInterrupt
        put(self, key, arrays)

    with patch.object(Checkpoint, "put", counted), contextlib.suppress(KeyboardInterrupt):
        STUDIES[name](checkpoint=Path(__file__).with_name(f"{name}.unfinished"))
