"""The examples in the source's docstrings print what they show."""

import doctest
import importlib
import pathlib

import pytest

import jaxgrad as jg

pytestmark = pytest.mark.usefixtures("quick_compiler")

PACKAGE = pathlib.Path(jg.__file__).parent
# Only modules with examples are imported: some of the others need a GPU's libraries.
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_of_a_module_print_what_they_show(name):
    outcome = doctest.testmod(importlib.import_module(name), verbose=False)
    assert outcome.attempted
    assert not outcome.failed
