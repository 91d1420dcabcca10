"""Evaluates the cells of one block of a sweep.

A cell is the *plain call* of the function on that cell's model, outside any JAX transformation.
If JAX can trace the function, compiled chunks give the same faster. The plain call then remains for
the cells that a chunk could not finish, and for a function that simulates.
"""

import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Callable, Iterator

import numpy as np

from .._base.host import check_memory
from .._results.status import SolveError, Status
from . import devices
from .block import Block
from .checkpoint import Checkpoint, CheckpointError
from .chunks import Chunks
from .enclosure import Enclosure, enclose
from .pieces import Piece, concatenate, label_output
from .simulate import simulate

# A chunk should take about this long, so that Ctrl-C is heard and the cores finish together. From
# one chunk to the next, the number of cells grows by at most this factor.
_CHUNK_SECONDS, _CHUNK_GROWTH = 0.2, 4
# Results are held this many times over while they are joined.
_COPIES = 3
# The failures that a plain call may avoid, since it can go on to more nodes or to another solver.
_UNFINISHED = Status.inaccurate, Status.not_converged


class Evaluator:
    def __init__(self, block: Block) -> None:
        self._block, self._chunks = block, _trace(block)
        if self._chunks:
            size = _COPIES * block.size * self._chunks.cell_bytes
            advice = "return less, or use fewer values"
            check_memory(f"the results of {block.size:,} cells", size, advice)

    @functools.cached_property
    def digest(self) -> str | None:
        """A digest of the user's code behind a cell, or None if that cannot be identified.

        A function without a trace may read anything. Its cells are never saved, but the simulations
        within them are, since those identify themselves.
        """
        if not self._block.verb:
            return self._chunks.digest() if self._chunks else None
        # A verb is known by our source, which unlike its trace is the same on every machine.
        if (digest := self._block.model_digest()) is None:
            return None
        return f"traced {digest}" if self._chunks else f"plain {digest}"

    def evaluate(self, checkpoint: Checkpoint | None, tick: Callable[[float], None]) -> list[Piece]:
        """Labelled pieces that hold every cell once, by its place in the flattened grid."""
        block, chunks = self._block, self._chunks
        if chunks is None:
            # Every process does all cells, since the function may itself share work between them.
            pieces = self._evaluate_share(range(block.size), checkpoint, tick)
        else:
            devices.agree_on(block.size, block.model, block.columns)
            share = devices.own_share(block.size)
            pieces = devices.gather_lists(self._evaluate_share(share, checkpoint, tick))
            pieces = _label_chunks(pieces, chunks)
            if chunks.names_order and not chunks.tiles:
                for cell in block.probes:  # only a plain call warns that an order is too coarse
                    self._call_plainly(cell, Enclosure())
        return [piece._replace(cells=block.offset + piece.cells) for piece in pieces]

    def _evaluate_share(
        self, share: range, checkpoint: Checkpoint | None, tick: Callable[[float], None]
    ) -> list[Piece]:
        pieces, is_missing = [], np.zeros(self._block.size, bool)
        is_missing[share.start : share.stop] = True

        def keep(piece: Piece) -> None:
            pieces.append(piece)
            is_missing[piece.cells] = False
            tick(len(piece.cells) * self._block.size / len(share))

        def work(cells: np.ndarray, cancelled: threading.Event) -> None:
            simulations = checkpoint and checkpoint.section(f"cell {cells[0]}")
            for piece in self._evaluate_cells(cells, Enclosure(simulations, cancelled)):
                holds_objects = any(array.dtype.hasobject for array in piece.arrays)
                if checkpoint and simulations and self.digest is not None and not holds_objects:
                    checkpoint.put(f"cells from {piece.cells[0]}", piece.pack())
                    simulations.clear()
                keep(piece)

        for packed in checkpoint.pieces() if checkpoint else ():
            keep(Piece.unpack(packed))
        _hand_out(np.flatnonzero(is_missing), work, self._chunks)
        return pieces

    def _evaluate_cells(self, cells: np.ndarray, enclosure: Enclosure) -> Iterator[Piece]:
        """Pieces that hold each of the cells once."""
        chunks, compiled, unfinished = self._chunks, None, np.ones(len(cells), bool)
        # A plain simulation is faster than a traced one, hears Ctrl-C, and saves as it goes.
        if chunks and not chunks.tiles:
            compiled = _run_chunk(chunks, cells)
            unfinished = np.isin(compiled.codes, _UNFINISHED) | _hides_failure(compiled)
            if not unfinished.all():
                yield compiled.select(~unfinished) if unfinished.any() else compiled
        for row in np.flatnonzero(unfinished):
            cell = cells[row : row + 1]
            outcome = self._call_plainly(cell.item(), enclosure)
            # After an error a trace, which raises nothing, still gives the cell's arrays.
            if isinstance(outcome, Piece):
                yield outcome
            elif compiled:
                yield _mark_failed(compiled.select(np.array([row])), outcome)
            elif chunks:
                yield _mark_failed(_run_chunk(chunks, cell), outcome)
            else:
                yield Piece(cell, np.array([outcome.value], np.int32), arrays=[], layout=())

    def _call_plainly(self, cell: int, enclosure: Enclosure) -> Piece | Status:
        """The cell's piece, or the status that stands for the error which it has raised."""
        try:
            output, code = self._call(cell, enclosure)
        except SolveError as error:
            return error.status
        except ValueError as error:
            if _is_refusal(error) and self._is_valid_call:
                return Status.invalid_input
            raise
        return label_output(output, np.array([cell]), np.array([code], np.int32), is_batch=False)

    def _call(self, cell: int, enclosure: Enclosure) -> tuple[object, object]:
        block = self._block
        with enclose(enclosure):
            if self._chunks is None:
                values = {path: column[cell] for path, column in block.columns.items()}
                return block.call(block.model.replace(**values))
            with devices.alone():  # the other processes are at other cells
                return block.call(self._chunks.model_of(cell))

    @functools.cached_property
    def _is_valid_call(self) -> bool:
        """Whether a refusal is due to one cell's numbers, and not to an argument of all cells.

        A trace has passed every check that needs no numbers. Without one, a few cells are tried.
        """
        if self._chunks:
            return True
        for cell in self._block.probes:
            with contextlib.suppress(ValueError):
                with contextlib.suppress(SolveError):
                    self._call(cell, Enclosure())
                return True
        return False


def _trace(block: Block) -> Chunks | None:
    # Processes share the cells of a trace. Of a lone simulation they had better share the runs.
    if block.verb is simulate and not block.columns:
        return None
    try:
        return Chunks(block)
    except Exception:  # a real fault comes again in the plain call
        return None


def _run_chunk(chunks: Chunks, cells: np.ndarray) -> Piece:
    leaves, codes = chunks.run(cells)
    return Piece(cells, codes, leaves)


def _hides_failure(piece: Piece) -> np.ndarray:
    """For each cell, whether a verb has failed and yet none of the function's numbers is NaN.

    That comes of `nanmin` or `where`. The plain call tells whether the function means it, by
    `throw=False`, or would have raised.
    """
    numbers = [x for x in piece.arrays if np.issubdtype(x.dtype, np.inexact)]
    hides = piece.codes != Status.ok
    if not numbers:
        return np.zeros_like(hides)
    for array in numbers:
        hides[hides] = ~np.isnan(array[hides]).any(axis=tuple(range(1, array.ndim)))
    return hides


def _mark_failed(piece: Piece, status: Status) -> Piece:
    """A compiled cell whose plain call has raised, with that status and with NaN to show it."""
    piece = piece._replace(codes=np.array([status.value], np.int32))
    if not _hides_failure(piece).item():
        return piece
    arrays = [x * np.nan if np.issubdtype(x.dtype, np.inexact) else x for x in piece.arrays]
    return piece._replace(arrays=arrays)


def _label_chunks(pieces: list[Piece], chunks: Chunks) -> list[Piece]:
    """Joins the compiled pieces into a labelled one. Labelling each would compile for each size."""
    labelled = [piece for piece in pieces if piece.layout is not None]
    if compiled := [piece for piece in pieces if piece.layout is None]:
        whole = concatenate(compiled)
        output = chunks.unflatten(whole.arrays)
        labelled.append(label_output(output, whole.cells, whole.codes, is_batch=True))
    return labelled


def _is_refusal(error: ValueError) -> bool:
    """Whether one of our checks of the input has raised the error, and not the user's own code."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    is_ours = innermost.f_globals.get("__name__", "").startswith("jaxdrift.")
    return is_ours and not isinstance(error, CheckpointError)


def _hand_out(
    cells: np.ndarray, work: Callable[[np.ndarray, threading.Event], None], chunks: Chunks | None
) -> None:
    """Calls `work` on all the cells, a few at a time. A thread takes the next when it is free."""
    if chunks is None:  # then the function may not be safe in threads either
        for cell in cells:
            work(np.array([cell]), threading.Event())
        return
    lock = threading.Lock()

    def take_turns(_: int, cancelled: threading.Event) -> None:
        nonlocal cells
        width = chunks.width if chunks.in_lockstep else 1
        while not cancelled.is_set():
            with lock:
                count = 1 if chunks.tiles else width * devices.local_count()
                taken, cells = np.split(cells, [count])
            if not len(taken):
                return
            began = time.perf_counter()
            work(taken, cancelled)
            if not chunks.in_lockstep:
                fitting = width * _CHUNK_SECONDS / (time.perf_counter() - began)
                width = int(np.clip(fitting, 1, min(chunks.width, _CHUNK_GROWTH * width)))

    if len(cells):
        if not chunks.tiles:
            chunks.compile()  # once for all threads, and here, where Ctrl-C can interrupt
        # A simulation has a thread for each of its tiles.
        workers = -(-devices.threads() // max(chunks.tiles, 1))
        devices.in_parallel(take_turns, range(workers), workers)
