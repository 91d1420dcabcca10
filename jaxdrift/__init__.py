import jax
jax.config.update("jax_enable_x64", True)
from ._models.lvq import LVQ
from ._models.scm import SCM
from ._models.state import State, RandomStart
from ._theory.curves import integrate
from ._theory.fixed_points import asymptote, plateau, fixed_point
from ._results.status import Status, SolveError
from ._simulation.simulate import simulate
from ._simulation.sample import sample
