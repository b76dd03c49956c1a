import collections
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mpjax import Field, Fields, get_policy
from mpjax.fields import ATOMISTIC

MEMBERS = {
    "is_integer": "N N_pair idx_i idx_j Za",
    "is_index": "N N_pair idx_i idx_j",
    "is_whole": "Q S",
    "is_target": "E Q S Qa Fa M2 M2a",
    "is_differentiated": "Ra",
    "is_gradient": "Fa",
    "is_per_atom": "Za Ra Qa Fa M2a",
    "is_uncertainty": "",
    "rank": "Ra Fa M2 M2a",
}


@pytest.mark.parametrize("query", MEMBERS)
def test_the_atomistic_preset(query):
    ask = getattr(ATOMISTIC, query)
    assert {name for name in ATOMISTIC if ask(name)} == set(MEMBERS[query].split())
    assert not ask("unknown")


def test_a_rank_is_an_int():
    assert {type(ATOMISTIC.rank(name)) for name in ("Ra", "E", "unknown")} == {int}


def test_suffixes_imply_roles():
    assert ATOMISTIC["E_var"] == Field(uncertainty=True)
    assert ATOMISTIC["Fa_std"] == Field(uncertainty=True, per_atom=True, rank=1)
    assert ATOMISTIC.is_gradient("anything_at_all_grad")
    for name in ("Ra_var", "other_std", "var", "grad", "E_variance"):
        assert ATOMISTIC[name] == Field()


def test_register_returns_a_new_registry():
    more = ATOMISTIC.register("stress", target=True, rank=2).register("E", Field())
    assert more.rank("stress") == 2 and more.is_uncertainty("stress_var")
    assert not more.is_target("E")
    assert "stress" not in ATOMISTIC and ATOMISTIC.is_target("E")


def test_a_registry_is_an_immutable_value():
    source = {"a": Field(target=True), "b": Field(whole=True)}
    fields, same = Fields(source), Fields(b=Field(whole=True), a=Field(target=True))
    source.clear()
    assert fields == same == pickle.loads(pickle.dumps(fields)) == eval(repr(fields)) != ATOMISTIC
    assert hash(fields) == hash(same)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fields._fields = {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Field(rank=True), "rank must be an int"),
        (lambda: Field(rank=-1), "rank must be an int"),
        (lambda: Field(target="no"), "True or False"),
        (lambda: Field(index=True, whole=True), r"Field\(whole=True\) alone"),
        (lambda: Fields(E="target"), "a name and a Field"),
        (lambda: Fields().register("E", Field(), target=True), "not both"),
        (lambda: get_policy("f32").cast_to_compute({}, fields=["E"]), "a Field for each name"),
    ],
)
def test_bad_definitions_say_what_to_write(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


Pair = collections.namedtuple("Pair", "Ra features")


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["", "jit"])
@pytest.mark.parametrize("cast", ["cast_to_compute", "cast_to_param", "cast_to_output"])
def test_casts_never_narrow_a_field_with_a_role_at_any_depth(cast, transform):
    fields = ATOMISTIC.register("embedding", per_atom=True, rank=1)
    x, cast = jnp.full(2, 1.0001), getattr(get_policy("f16/f16"), cast)
    batch = {
        "graphs": [Pair(x, x)],
        "out": {"E": {"parts": (x,)}, "E_std": x, "h_grad": x, "Q": np.asarray(x), "embedding": x},
        "by_number": {3: x},
    }
    result = transform(lambda tree: cast(tree, fields=fields))(batch)
    assert jax.tree.map(lambda leaf: leaf.dtype.itemsize, result) == {
        "graphs": [Pair(4, 2)],
        "out": {"E": {"parts": (4,)}, "E_std": 4, "h_grad": 4, "Q": 4, "embedding": 2},
        "by_number": {3: 2},
    }


@pytest.mark.parametrize(
    ("policy", "before", "after"),
    [
        ("f32/f32", np.float64, np.float64),
        ("f32/f32", np.float16, np.float32),
        ("f16/f32", jnp.bfloat16, jnp.bfloat16),
        ("bf16/f32", np.float16, np.float16),
    ],
)
def test_a_field_with_a_role_is_cast_only_if_nothing_is_lost(policy, before, after):
    batch = get_policy(policy).cast_to_compute({"E": np.ones(1, before)}, fields=ATOMISTIC)
    assert batch["E"].dtype == after


def make_batch(atoms=(6,), examples=(2,)):
    return {
        "N": np.full(examples, 3),
        "idx_i": np.zeros(12, np.uint32),
        "Za": np.ones(atoms, np.int32),
        "Ra": np.zeros((*atoms, 3), np.float32),
        "Fa": np.zeros((*atoms, 3), np.float32),
        "E": np.zeros(examples, np.float32),
        "M2": np.zeros((*examples, 3), np.float32),
        "E_grad": np.zeros((*atoms, 3), np.float32),
        "features": np.zeros((1, 2, 3, 4), np.float16),
    }


@pytest.mark.parametrize(("atoms", "examples"), [((6,), (2,)), ((2, 3), (2,)), ((3,), ())])
def test_check_passes_each_layout_and_finds_a_fault_in_it(atoms, examples):
    batch = make_batch(atoms, examples)
    jax.eval_shape(ATOMISTIC.check, batch)
    ATOMISTIC.check(jax.tree.map(lambda x: x[None], batch), leading_axes=1)
    with pytest.raises(ValueError, match=r":\n  Fa has shape [^\n]*$"):
        ATOMISTIC.check(batch | {"Fa": batch["Fa"][..., 0]})


def test_check_reads_python_numbers_and_lists():
    ATOMISTIC.check({"E": -76.4, "Za": [8, 1, 1], "name": "water"})
    with pytest.raises(ValueError, match="Za/0 is float64"):
        ATOMISTIC.check({"Za": [8.0]})


def test_check_reports_every_fault_by_name():
    batch = make_batch() | {
        "idx_i": np.zeros(12, np.float32),
        "Q": np.zeros(2, np.int32),
        "Ra": np.zeros((6, 3), np.float16),
        "E": np.zeros((2, 1), np.float32),
        "Fa_var": np.zeros(6, np.float32),
    }
    with pytest.raises(ValueError) as caught:
        ATOMISTIC.check({"train": batch})
    assert {line.split(",")[0].strip() for line in str(caught.value).splitlines()[1:]} == {
        "train/idx_i is float32",
        "train/Q is int32",
        "train/Ra is float16",
        "train/E has shape (2",
        "train/Fa_var has shape (6",
    }
