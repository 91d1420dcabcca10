"""The folders and the modules import one another in one direction."""

import ast
import collections
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "jaxdrift"
# A folder may import from those on earlier lines, and never from one beside it.
ORDER = """
    _base
    _jax
    _averages
    _core
    _user_code
    _optimizers _worlds
    _learners
    _results
    _theory _simulation
    _jobs
    _tuning
    _io
    _plot
    _studies
    _cli
"""
RANK = {name: rank for rank, line in enumerate(ORDER.splitlines()) for name in line.split()}


def import_graph(package):
    """For each module, those of the package that it imports anywhere, within functions too."""
    files = {
        path.relative_to(package).with_suffix("").parts: path for path in package.rglob("*.py")
    }
    files = {name[:-1] if name[-1] == "__init__" else name: path for name, path in files.items()}
    graph = {name: set() for name in files}
    for name, path in files.items():
        folder = path.relative_to(package).parts[:-1]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                base = (package.name, *folder)[: len(folder) + 2 - node.level] if node.level else ()
                base += tuple(node.module.split(".")) if node.module else ()
                targets = [(*base, alias.name) for alias in node.names]
            else:
                names = node.names if isinstance(node, ast.Import) else ()
                targets = [tuple(alias.name.split(".")) for alias in names]
            for top, *target in targets:
                target = tuple(target) if tuple(target) in files else tuple(target[:-1])
                # The package itself loads each public name only when it is used.
                if top == package.name and target:
                    graph[name].add(target)
    return graph


GRAPH = import_graph(SOURCE)
FOLDERS = {(a[0], b[0]) for a, targets in GRAPH.items() for b in targets if a and a[0] != b[0]}


def test_no_modules_import_one_another_in_a_circle():
    graphlib.TopologicalSorter(GRAPH).prepare()
    assert ("_core", "flow") in GRAPH["_theory", "chart"]


def test_a_circle_through_an_import_within_a_function_is_seen(tmp_path):
    (package := tmp_path / "toy").mkdir()
    (package / "a.py").write_text("from .b import g")
    (package / "b.py").write_text("def g():\n    import toy.a")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()


def test_folders_import_only_earlier_ones():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == RANK.keys()
    assert [(a, b) for a, b in FOLDERS if a in RANK and b in RANK and RANK[b] >= RANK[a]] == []


def test_the_theory_and_the_engines_know_no_particular_part():
    parts = "_learners", "_optimizers", "_worlds"
    assert [(a, b) for a, b in FOLDERS if a in ("_theory", "_simulation") and b in parts] == []


def test_every_module_has_a_home_and_a_name_of_its_own():
    assert [path.name for path in SOURCE.glob("_[!_]*.py")] == []
    names = collections.Counter(path.stem for path in SOURCE.rglob("[!_]*.py"))
    assert [name for name, count in names.items() if count > 1] == []
