"""The recipes that need a large package. Each runs where that is installed, as Keras always is."""

import importlib.util

import pytest

from tests.test_docs import MANUAL, OPTIONAL, blocks

PAGE = MANUAL / "recipes.md"
(_, IMPORTS), *_ = BLOCKS = blocks(PAGE, "python")
RECIPES = [
    pytest.param(needs[1], "\n" * offset + code, id=needs[1])
    for offset, code in BLOCKS
    if (needs := OPTIONAL.search(code))
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Theirs, of JAX's old names.
@pytest.mark.parametrize(("package", "code"), RECIPES)
def test_the_recipe_runs(package, code, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Keras writes its settings there.
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    if package == "transformers" and not importlib.import_module(package).__version__ < "5":
        pytest.skip("transformers 5 has no Flax models")
    namespace = {}
    exec(IMPORTS, namespace)
    exec(compile(code, str(PAGE), "exec"), namespace)
