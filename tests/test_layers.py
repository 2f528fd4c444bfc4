"""Imports run one way."""

import ast
import graphlib
import pathlib

import jaxgrad

ROOT = pathlib.Path(jaxgrad.__file__).parent
# The packages that each may import, beside itself and the files at the top.
ALLOWED = {
    "runtime": set(),
    "data": {"runtime"},
    "optimize": {"data", "runtime"},
    "logistic": {"optimize", "data", "runtime"},
    "metrics": {"data", "runtime"},
    "modes": {"metrics", "data", "runtime"},
    "plot": {"optimize", "modes", "data", "runtime"},
}
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
    for path in ROOT.rglob("*.py")
    if path.name != "__init__.py"
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{each.name}" for each in node.names))


IMPORTS = {name: set(imported(path)) for name, path in FILES.items()}


def test_a_package_imports_only_those_below_it():
    for name, others in IMPORTS.items():
        own = name.split(".")[1]
        used = {each.split(".")[1] for each in others if each.startswith("jaxgrad.")}
        assert used & ALLOWED.keys() <= {own} | ALLOWED.get(own, set()), name


def test_no_files_import_each_other():
    assert FILES.keys() <= set(graphlib.TopologicalSorter(IMPORTS).static_order())


def test_only_estimators_import_scikit_learn():
    users = [name for name, others in IMPORTS.items() if any("sklearn" in each for each in others)]
    assert users
    assert all(name.endswith(("estimator", "classifier")) for name in users)
