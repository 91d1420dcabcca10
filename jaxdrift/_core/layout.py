"""Which vectors are tracked."""

from typing import NamedTuple


class Layout(NamedTuple):
    """The learner's rows, and the world's orthonormal frame, whose combinations are the teachers.

    The learner has blocks of K `vectors`. The frame has `blocks` of rows, each with M for every
    task. Its overlaps with itself are fixed, so a state is the learner's overlaps with it and with
    itself.
    """

    K: int
    M: int
    tasks: int = 1
    # What each block of the frame is for, as the drift names them.
    blocks: tuple[str, ...] = ("teachers",)
    # Whether each task has its own copy of the learner's extras.
    heads: bool = False
    # What each block of the learner's rows is for, as the optimiser names them.
    vectors: tuple[str, ...] = ("students",)
    # Those of the spectrum, within each of which the overlaps are tracked. White inputs have none.
    bands: int = 0

    @property
    def teachers(self) -> int:
        return self.tasks * self.M

    @property
    def frame(self) -> int:
        return len(self.blocks) * self.teachers

    @property
    def rows(self) -> int:
        """The learner's."""
        return len(self.vectors) * self.K

    @property
    def tracked(self) -> int:
        return self.rows + self.frame

    @property
    def predicting(self) -> slice:
        """The rows whose error counts."""
        return slice(0, self.K)

    @property
    def learning(self) -> slice:
        """The rows that a step sees."""
        first = self.vectors.index("students") * self.K
        return slice(first, first + self.K)

    def __str__(self) -> str:
        more = f", {self.tasks} tasks" * (self.tasks > 1) + ", heads" * self.heads
        more += f", {self.bands} bands" * (self.bands > 0)
        more += "".join(
            f", an optimizer that keeps the {name}" for name in self.vectors if name != "students"
        )
        return f"K = {self.K}, M = {self.M}{more} and a frame of {' and '.join(self.blocks)}"
