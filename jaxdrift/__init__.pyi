from . import plot as plot
from ._models.lvq import LVQ as LVQ
from ._models.scm import SCM as SCM
from ._models.state import RandomStart as RandomStart
from ._models.state import State as State
from ._results.curve import Curve as Curve
from ._results.fixed_point import FixedPoint as FixedPoint
from ._results.moments import Moments as Moments
from ._results.optimum import Optimum as Optimum
from ._results.runs import Runs as Runs
from ._results.runs import Stream as Stream
from ._results.status import SolveError as SolveError
from ._results.status import Status as Status
from ._simulation.sample import sample as sample
from ._simulation.simulate import simulate as simulate
from ._theory.critical import critical as critical
from ._theory.curves import integrate as integrate
from ._theory.escape import escape_time as escape_time
from ._theory.fixed_points import asymptote as asymptote
from ._theory.fixed_points import fixed_point as fixed_point
from ._theory.fixed_points import plateau as plateau
from ._tuning.optimize import optimize as optimize
from ._tuning.sweep import sweep as sweep

__version__: str
