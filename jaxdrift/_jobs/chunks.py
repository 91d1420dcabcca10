"""The trace of a sweep's function, and the compiled program that runs it on a chunk of cells.

On a CPU the cells of a chunk follow one another, so a slow one holds up no other. An accelerator
does a chunk in lockstep, and so does a CPU for replays, which all take the same steps.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._base.host import compiler_options, is_accelerated
from .._core.fields import with_fields, write
from .._core.model import AbstractModel
from .._core.verbs import collect_report
from .._core.world import has_spectrum
from .._jax.fingerprint import code_digest, fingerprint
from .._jax.jaxprs import callbacks
from .._jax.program import Program
from .._results.base import AbstractResult
from .._user_code.traced import Traced
from . import devices
from .block import Block
from .enclosure import Enclosure, enclose
from .tiles import tile_size

# The most bytes of results in a chunk, on each device.
_CHUNK_BYTES = 2**25
# The most cells in a chunk: enough to fill an accelerator, and on a CPU to hide the cost of a call.
_ACCELERATOR_WIDTH, _CPU_WIDTH = 2**14, 256


class Chunks:
    """Traces a block's function. That raises if the function needs concrete numbers."""

    def __init__(self, block: Block) -> None:
        self._block = block
        with collect_report() as report, enclose(Enclosure()) as enclosure:
            self._traced = Traced(self._call, block.model)
        # Whether one of its verbs was given the order of a quadrature.
        self.names_order = report.names_order
        # The most tiles in one of its simulations, or 0 if it has none.
        self.tiles = max((-(-job.runs // tile_size(job)) for job in enclosure.jobs), default=0)

        output, status = self._traced.operations.shapes
        self._structure = jax.tree.structure(output)
        self.cell_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((output, status)))
        lanes = _ACCELERATOR_WIDTH if is_accelerated() else min(report.lanes, default=1)
        self.in_lockstep = lanes > 1
        cells_each = -(-block.size // (devices.count() * devices.threads()))
        widest = min(cells_each, lanes) if self.in_lockstep else _CPU_WIDTH
        # The most cells in a chunk, on each device. A simulation is a chunk by itself.
        self.width = 1 if self.tiles else int(np.clip(_CHUNK_BYTES // self.cell_bytes, 1, widest))

    def _call(self, model: AbstractModel) -> tuple[object, Int[Array, ""]]:
        """Evaluates a cell. A spectrum that is not swept stays concrete, as it picks the solver."""
        block = self._block
        if has_spectrum(model) and not any(path.startswith("spectrum") for path in block.columns):
            model = with_fields(model, spectrum=block.model.spectrum)
        return jax.tree.map(
            lambda x: x.as_cell() if isinstance(x, AbstractResult) else x,
            block.call(model),
            is_leaf=lambda x: isinstance(x, AbstractResult),
        )

    def digest(self) -> str | None:
        """A digest of what a cell computes and returns, or None if it calls back to the user."""
        jaxpr, shapes = self._traced.operations.jaxpr, self._traced.operations.shapes
        modules = [str(getattr(callback, "__module__", None)) for callback in callbacks(jaxpr)]
        if not all(name.startswith(("jaxdrift.", "equinox.")) for name in modules):
            return None
        names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shapes)]
        return fingerprint(self._traced.closed_over, code_digest(jaxpr), names)

    def model_of(self, cell: int) -> AbstractModel:
        """The model that the compiled program is given for this cell."""
        return jax.tree.map(lambda column: jnp.asarray(column[cell]), self._models)

    def compile(self) -> None:
        _run_chunk.shapes(self._traced, self.in_lockstep, *self._deal(np.zeros(1, int)))

    def run(self, cells: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The leaves of the function's output, with a row for each of the cells, and the codes."""
        found = _run_chunk(self._traced, self.in_lockstep, *self._deal(cells))
        turn, device = np.divmod(np.arange(len(cells)), devices.local_count())
        *leaves, codes = (np.asarray(x)[device * self.width + turn] for x in jax.tree.leaves(found))
        return leaves, codes

    def unflatten(self, leaves: list[np.ndarray]) -> object:
        """The function's output, from leaves such as `run` gives."""
        return jax.tree.unflatten(self._structure, leaves)

    @functools.cached_property
    def _models(self) -> AbstractModel:
        """All cells' models. Every field gets a column, so one program serves whichever vary."""
        block = self._block
        models = jax.tree.map(lambda x: np.broadcast_to(x, (block.size, *x.shape)), block.model)
        return jax.tree.map(np.asarray, write(models, block.columns))

    def _deal(self, cells: np.ndarray) -> tuple[AbstractModel, np.ndarray]:
        """Deals the cells out to the devices in turn. Gives their models, and each device's count.

        Slots that are left over repeat the last cell.
        """
        count = devices.local_count()
        slots = np.arange(self.width * count).reshape(self.width, count).T.ravel()
        dealt = cells[np.minimum(slots, len(cells) - 1)]
        counts = np.bincount(np.arange(len(cells)) % count, minlength=count)
        return jax.tree.map(lambda column: column[dealt], self._models), counts


@functools.partial(Program, options=compiler_options)
def _run_chunk(
    function: Traced, in_lockstep: bool, models: AbstractModel, counts: Int[Array, " devices"]
) -> object:
    def on_device(models: AbstractModel, counts: Int[Array, "1"]) -> object:
        if in_lockstep:
            return jax.vmap(function)(models)

        def store[Results](i: Int[Array, ""], results: Results) -> Results:
            cell = function(jax.tree.map(lambda column: column[i], models))
            return jax.tree.map(lambda whole, part: whole.at[i].set(part), results, cell)

        width, shapes = len(jax.tree.leaves(models)[0]), function.operations.shapes
        empty = jax.tree.map(lambda leaf: jnp.zeros((width, *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, counts[0], store, empty)

    return devices.shard_over_devices(on_device)(models, counts)
