import gc
import os
import tempfile
import zlib
from pathlib import Path

import jax
import matplotlib
import pytest
from hypothesis import settings

TURNS = 32  # CI runs one part of the rare tests, and the next part with the next commit

# Compilation is most of the suite's time. All its processes share one cache, which ends with it
# unless JAXDRIFT_TEST_CACHE names a folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ.get("JAXDRIFT_TEST_CACHE", CACHE.name)
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
gc.set_threshold(100_000, 20, 100)
matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--turn",
        type=int,
        help=f"run only one of the {TURNS} parts of the rare tests: this number, modulo {TURNS}",
    )


def pytest_collection_modifyitems(config, items):
    if (turn := config.getoption("turn")) is None:
        return

    def waits(item):
        part = zlib.crc32(item.nodeid.encode()) % TURNS
        return item.get_closest_marker("rare") and part != turn % TURNS

    config.hook.pytest_deselected(items=list(filter(waits, items)))
    items[:] = [item for item in items if not waits(item)]


@pytest.fixture(autouse=True)
def room_for_programs():
    """Compiled programs take memory mappings, and beyond Linux's 65,530 of them XLA crashes."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()
