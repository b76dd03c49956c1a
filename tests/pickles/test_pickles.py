"""What each release pickled opens whole, and gives the results that it gave then."""

import gzip
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import mpjax
from mpjax._modules import old_pickles
from mpjax._modules.wrapping import plan_of
from tests.modules.helpers import matmuls
from tests.pickles import objects

RELEASES = ("3efea8b", "57483d9", "b5676a1")
MODELS = [(release, library) for release in RELEASES for library in objects.models_of(release)]
# Each of two layers rounds its result to bf16, and another order of summing may round it apart.
BUDGET = 2 * 2.0**-8


def stored(release):
    return pickle.loads(gzip.decompress((objects.FOLDER / f"{release}.pkl.gz").read_bytes()))


def structure(model):
    return nnx.graphdef(model) if isinstance(model, nnx.Module) else jax.tree.structure(model)


@pytest.mark.parametrize(("release", "library"), MODELS)
def test_a_model_gives_the_results_that_it_gave(release, library):
    model, args, expected = pickle.loads(stored(release)[library])
    error = np.linalg.norm(objects.call(model, args) - expected) / np.linalg.norm(expected)
    assert error < BUDGET
    precisions = matmuls(lambda x: objects.call(model, (*args[:-1], x)), objects.X)
    assert precisions == ["bf16", "bf16", "f32"]


@pytest.mark.parametrize(("release", "library"), MODELS)
def test_a_model_equals_one_that_is_wrapped_now(release, library):
    model, args, _ = pickle.loads(stored(release)[library])
    fresh, fresh_args = objects.models_of(release)[library](library)
    assert plan_of(model) == plan_of(fresh) and plan_of(model).rules
    assert type(model) is type(fresh) and structure(model) == structure(fresh)
    held, made = (args, fresh_args) if library == "linen" else (model, fresh)
    for old, new in zip(jax.tree.leaves(held), jax.tree.leaves(made), strict=True):
        np.testing.assert_array_equal(old, new, strict=True)


@pytest.mark.parametrize("release", RELEASES[1:])
def test_settings_are_those_that_are_made_now(release):
    assert pickle.loads(stored(release)["settings"]) == objects.settings()


@pytest.mark.parametrize("release", RELEASES[1:])
def test_an_optimizer_goes_on_from_its_state(release):
    before, expected = pickle.loads(stored(release)["optimizer"])
    start = mpjax.master_weights(*before)["w"]
    moved = mpjax.master_weights(*objects.step(*before))["w"] - start
    # The int8 compensation is rounded at random, to 1/256 of a weight's last place of 2**-10.
    np.testing.assert_allclose(moved, expected - start, rtol=0, atol=2.0**-17)
    assert abs(moved).max() > 5e-3


@pytest.mark.thorough
def test_a_pickle_may_be_the_first_to_import_mpjax():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).__name__)"
    run = subprocess.run(
        [sys.executable, "-c", script],
        input=b"cmpjax._modules.nnx_frozen\nFrozenParam\n.",  # That class, by its old name.
        cwd=objects.FOLDER.parents[1],
        capture_output=True,
    )
    assert run.stdout.strip() == b"FrozenParam", run.stderr


def test_each_old_name_is_one_that_a_release_stored():
    data = b"".join(entry for release in RELEASES for entry in stored(release).values())
    for module, names in old_pickles.MOVED.items():
        assert all(word.encode() in data for word in (f"mpjax._modules.{module}", *names))
