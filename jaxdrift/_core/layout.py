"""How many vectors the internal state tracks, and what each is for."""

from typing import NamedTuple


class Layout(NamedTuple):
    """The learner's rows, and the world's orthonormal frame, whose combinations are the teachers.

    The learner has a block of K rows for each of `vectors`. The frame has `blocks`, each with M
    rows for every task. The frame's overlaps with itself are fixed, so a state needs only those of
    the learner's rows with one another and with the frame.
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
    # The spectrum's number of bands, or 0 if there is no spectrum. Files hold this field.
    bands: int = 0

    @property
    def band_count(self) -> int:
        """The length of a tracked state's last axis. White inputs are one band."""
        return max(self.bands, 1)

    @property
    def teachers(self) -> int:
        return self.tasks * self.M

    @property
    def frame(self) -> int:
        return len(self.blocks) * self.teachers

    @property
    def rows(self) -> int:
        """The number of the learner's rows, including the optimiser's."""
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
        """The rows from which the learner's step is computed."""
        first = self.vectors.index("students") * self.K
        return slice(first, first + self.K)

    def __str__(self) -> str:
        parts = [f"K = {self.K}", f"M = {self.M}"]
        if self.tasks > 1:
            parts.append(f"{self.tasks} tasks")
        if self.heads:
            parts.append("heads")
        if self.bands:
            parts.append(f"{self.bands} bands")
        parts += [f"an optimizer that keeps the {x}" for x in self.vectors if x != "students"]
        return f"{', '.join(parts)} and a frame of {' and '.join(self.blocks)}"
