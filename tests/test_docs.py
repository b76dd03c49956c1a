"""Everything that the README, the manual and the docstrings show is run here."""

import doctest
import importlib
import importlib.util
import pkgutil
import re
import shlex
import sys
import textwrap
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import mpjax
from mpjax import fields
from mpjax._tools import cli

ROOT = Path(__file__).parent.parent
README, MANUAL = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(MANUAL.glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
SHELLS = ("sh", "bash", "console")


def blocks(page, *languages):
    """Each block in one of `languages`, with the count of the page's lines before it."""
    text = page.read_text(encoding="utf-8")
    return [
        (text.count("\n", 0, match.start(3)), textwrap.dedent(match[3]))
        for match in FENCE.finditer(text)
        if match[2] in languages
    ]


def run_python(page, namespace):
    for offset, code in blocks(page, "python"):
        # Padded, so that a traceback points at the page's own line.
        exec(compile("\n" * offset + code, str(page), "exec"), namespace)


def commands(page):
    """Each shell command of a page, with the output that the page shows for it."""
    for _, code in blocks(page, "sh", "bash"):
        yield from ((line, "") for line in code.replace("\\\n", " ").splitlines())
    for _, code in blocks(page, "console"):
        for session in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]:
            yield session.partition("\n")[::2]


def docstrings():
    names = [module.name for module in pkgutil.walk_packages(mpjax.__path__, "mpjax.")]
    modules = [mpjax, *(importlib.import_module(n) for n in names if n != "mpjax.__main__")]
    found = (test for module in modules for test in doctest.DocTestFinder().find(module))
    return [pytest.param(test, id=test.name) for test in found if test.examples]


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Gives each example an empty directory, and undoes what it sets in JAX's config."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Keras writes its settings there.
    before = dict(jax.config.values)
    yield
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")  # Its use of JAX's old names.
def test_python_blocks_run(page, monkeypatch):
    # Dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    run_python(page, vars(module))


def test_the_architecture_page_shows_what_the_passes_write():
    page, namespace = MANUAL / "architecture.md", {}
    run_python(page, namespace)
    first, *_, last = namespace["printed"]
    assert [text.strip() for _, text in blocks(page, "text")] == [first, last]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_by_its_spelling(page):
    text = page.read_text(encoding="utf-8")
    languages = [match[2] for match in FENCE.finditer(text)]
    assert 2 * len(languages) == len(re.findall(r"^[^\w\n]*(?:```|~~~)", text, re.MULTILINE))
    assert set(languages) <= {"python", *SHELLS, "diff", "text", "yaml", "json", "toml", ""}


@pytest.mark.parametrize("test", docstrings())
def test_docstring_examples_run(test):
    test.globs = {"__name__": __name__}
    run_python(MANUAL / "api.md", test.globs)  # The imports that the reference says they assume.
    report = []
    result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not result.failed, "".join(report)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        pytest.param(
            command,
            shown,
            id=f"{page.name}: {command}",
            marks=pytest.mark.slow if command.startswith("mpjax check") else (),
        )
        for page in PAGES
        for command, shown in commands(page)
        if command.startswith("mpjax ")
    ],
)
def test_mpjax_commands_print_what_is_shown(command, shown, capsys):
    save_file({"head.bias": np.array([1, 70000], np.float32)}, "model.safetensors")
    status = cli.main(shlex.split(command, comments=True)[1:])
    assert status == (1 if shown.startswith("mpjax: ") else 0)

    def portable(output):
        return output.partition("This device")[0].split()

    if shown:
        assert portable("".join(capsys.readouterr())) == portable(shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_too_long_to_run_exist(page):
    inline = re.findall(r"`([^`]+)`", FENCE.sub("", page.read_text(encoding="utf-8")))
    code = "\n".join([*inline, *(command for command, _ in commands(page))])
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make ([a-z][\w-]*)", code, re.MULTILINE)) <= set(targets)
    for name in re.findall(r"python3? -m ([a-z][\w.]*\w)\b(?!\.)", code):
        assert importlib.util.find_spec(name), name


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/([\w-]+\.md)", README.read_text(encoding="utf-8"))
    assert set(linked) == {page.name for page in PAGES[1:]}


def test_the_reference_has_every_public_name():
    page = (MANUAL / "api.md").read_text(encoding="utf-8")
    listed = re.findall(r"^::: (mpjax\.[^_]\S*)", page, re.MULTILINE)
    presets = set(fields.__all__) - set(mpjax.__all__)
    names = {*mpjax.__all__, *(f"fields.{name}" for name in presets)} - {"fields"}
    assert set(listed) == {f"mpjax.{name}" for name in names}
