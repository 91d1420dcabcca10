"""The version of a job's numbers. A checkpoint of another version is never continued.

Raise a job's version with any change to the numbers that the same call gives, beyond rounding, or
to the pieces that it saves.
"""

from .._core.transformation import uses_optax
from .job import Job
from .recorded_errors import needs_witnesses

# The version of a checkpoint that names none.
FIRST = 1
# The version of every sweep, since its function may call any verb.
LATEST = 2


def version_of(job: Job) -> int:
    """The version of a simulation's numbers."""
    has_changed = job.engine.name == "diffusion" or uses_optax(job.model) or needs_witnesses(job)
    return 2 if has_changed else FIRST
