"""The examples, and the code in the manual, run as written."""

import functools
import inspect
import pathlib
import re
import runpy
import sys

import jax
import matplotlib.pyplot as plt
import pytest

import jaxgrad as jg

ROOT = pathlib.Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The first cell of a row in the API's tables: a name, and perhaps its parameters.
ENTRY = re.compile(r"^\| `([\w.]+)(\(.*?\))?` \|", re.MULTILINE)
API = dict(ENTRY.findall((ROOT / "docs/api.md").read_text("utf-8")))
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def _restore_precision():
    before = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture(autouse=True)
def _draw_off_screen(monkeypatch, tmp_path):
    def show():
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()

    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", show)
    monkeypatch.chdir(tmp_path)
    with plt.rc_context():
        yield
    plt.close("all")


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs_and_prints(script, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.name)
def test_a_page_runs_without_error_or_warning(page):
    exec(compile("\n".join(BLOCK.findall(page.read_text("utf-8"))), page.name, "exec"), {})


def public_names(module, prefix=""):
    for name in module.__all__:
        if inspect.ismodule(member := getattr(module, name)):
            yield from public_names(member, f"{name}.")
        else:
            yield prefix + name


def member_of(name):
    return functools.reduce(getattr, name.split("."), jg)


def written(function):
    """Return a signature without `self` and annotations, in the page's quotation marks."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def test_the_api_page_lists_every_public_name():
    assert set(public_names(jg)) <= set(API)


@pytest.mark.parametrize("name", API)
def test_the_api_page_gives_the_signature_of_the_code(name):
    member = member_of(name)
    if member in (jg.Result, jg.Shift, jg.Status, jg.ConvergenceWarning):
        assert not API[name]
    else:
        options = written(jg.minimize).removeprefix("(fun, x0, ")
        options = options.removeprefix("*, ") if " *, " in API[name] else options
        assert written(member) in (API[name], API[name].replace("**options)", options))
