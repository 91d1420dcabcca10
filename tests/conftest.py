import matplotlib
from hypothesis import settings

from jaxdrift._cli.compiler import compile_quickly

compile_quickly()
matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
