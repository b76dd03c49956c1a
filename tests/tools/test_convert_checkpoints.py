"""`mpjax convert` on whole checkpoints, and `mpjax.convert` on the same trees."""

import inspect
import json
import subprocess
import sys
import tracemalloc

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization, traverse_util
from safetensors.numpy import load_file, save_file

import mpjax
from mpjax._tools.cli import main
from mpjax._tools.weights.staging import staging
from tests.frozen.reference import decode
from tests.optimizer.helpers import assert_same_bits, normal
from tests.optimizer.test_stored_format import read_weight

X = np.full(2, 1e-9, np.float32)
INDEX = "model.safetensors.index.json"
RATE = "learning_rate"
F16 = mpjax.get_policy("f16/f16")


def command(source, target, *options):
    return main(["convert", str(source), str(target), "--precision", *options])


def flat(tree):
    leaves = traverse_util.flatten_dict(serialization.to_state_dict(tree), sep=".")
    return {name: np.asarray(leaf) for name, leaf in leaves.items() if leaf is not None}


def save_shards(tensors, folder):
    """Each tensor in another shard than the one before it."""
    folder.mkdir()
    homes = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == home}, folder / home)
    (folder / INDEX).write_text(json.dumps({"metadata": {"note": 1}, "weight_map": homes}))


def load_shards(folder):
    index = json.loads((folder / INDEX).read_text())
    tensors = {name: load_file(folder / home)[name] for name, home in index["weight_map"].items()}
    assert index["metadata"] == {"note": 1, "total_size": sum(x.nbytes for x in tensors.values())}
    return tensors


def save_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)


def load_orbax(folder, like=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, like)


CODECS = {
    "safetensors": (lambda tree, path: save_file(flat(tree), path), load_file),
    "shards": (lambda tree, path: save_shards(flat(tree), path), load_shards),
    "msgpack": (
        lambda tree, path: path.write_bytes(serialization.to_bytes(tree)),
        lambda path: serialization.msgpack_restore(path.read_bytes()),
    ),
    "orbax": (save_orbax, load_orbax),
}


@pytest.fixture(params=[*CODECS, "function"])
def converted(request, tmp_path):
    """Gives a tree's tensors, by name, after a conversion to each of some storages in turn."""

    def convert(tree, *storages):
        if request.param == "function":
            tree = serialization.to_state_dict(tree)
            for storage in storages:
                tree, _ = mpjax.convert(tree, f"f32/{storage}")
            return flat(tree)
        save, load = CODECS[request.param]
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        save(tree, folder / "0")
        for i, storage in enumerate(storages):
            assert command(folder / str(i), folder / str(i + 1), storage) == 0
        return flat(load(folder / str(len(storages))))

    return convert


def test_what_is_no_weight_is_not_damaged(converted):
    others = {
        "rotary.inv_freq": X,
        "bn": {"running_var": X},
        "norm": {"mean": X, "var": X},
        "up": {"weight": np.ones(2, np.int8), "scale": X},
        "down": {"qweight": np.ones(2, np.int32), "scales": X},
        "gate": {"weight_scale_inv": X},
        "adam": optax.scale_by_adam().init({"w": X})._replace(nu={"w": X}),
        "rmsprop": optax.rmsprop(1.0, initial_scale=1e-9).init({"w": X}),
        "ours": mpjax.optimizer(optax.sgd(1.0), "f16/f32", loss_scale=2.0**20).init({"w": X}),
    }
    weights = {"w": X, "vae": {"mean": {"kernel": X}, "var": {"kernel": X}}, "ln": {"scale": X}}
    result = converted(others | weights, "f16")
    assert_same_bits({name: result.pop(name) for name in flat(others)}, flat(others))
    assert_same_bits(result, {name: x.astype(np.float16) for name, x in flat(weights).items()})


def test_our_own_compensation_is_folded_in(converted):
    exact = {"dense": {"kernel": np.asarray(normal(0, 4, 3)), "bias": np.float32([1.001, 3, -2])}}
    params, state = mpjax.convert(exact, "bf16/bf16", mpjax.optimizer(optax.adam(1.0), "bf16/bf16"))
    checkpoint = {"params": params, "target": params, "opt_state": state}
    exported, moved = converted(checkpoint, "f32"), converted(checkpoint, "f16")
    for name, expected in flat(exact).items():
        weight, residual = f"params.{name}", f"opt_state.residual.{name}"
        assert_same_bits(exported[weight], expected)
        assert not exported[residual].any()
        assert moved[weight].dtype == np.float16
        np.testing.assert_array_equal(read_weight(moved[weight], moved[residual]), expected)
        assert_same_bits(moved[f"target.{name}"], flat(params)[name])


def test_matrices_are_frozen_and_thawed(converted):
    model, x = nn.Sequential([nn.Dense(64), nn.Dense(65), nn.Dense(2)]), np.zeros((1, 70), "f4")
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    tree = jax.tree.map(lambda leaf: np.asarray(normal(0, *leaf.shape)), shapes)
    expected, _ = mpjax.convert(
        tree, jax.eval_shape(mpjax.wrap(model, "f32/nf4").init, jax.random.key(0), x)
    )
    assert_same_bits(converted(tree, "nf4"), flat(expected))
    thawed = converted(expected, "int8", "f32")["params.layers_1.kernel"]
    kernel = decode(expected["params"]["layers_1"]["kernel"])
    np.testing.assert_allclose(thawed, kernel, atol=np.abs(kernel).max() / 250, strict=True)


def test_compensation_that_fits_two_trees_needs_a_choice(tmp_path, capsys):
    tx = mpjax.optimizer(optax.sgd(1.0), "bf16/bf16")
    params, state = mpjax.convert({"w": np.float32([1.001])}, "bf16/bf16", tx)
    save_file(flat((params, params, state)), tmp_path / "in")
    assert command(tmp_path / "in", tmp_path / "out", "f32") == 1
    assert "fits both '0' and '1'" in capsys.readouterr().err
    assert command(tmp_path / "in", tmp_path / "out", "f32", "--keep", "0.*") == 0
    assert load_file(tmp_path / "out")["1.w"] == np.float32(1.001)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"kernel": np.full((64, 64), np.inf, np.float32)}, "which nf4 cannot store"),
        ({"k.int8_v1_codes": np.ones((2, 2), np.int8)}, "name their index"),
        ({"k.int8_v2_codes": np.ones(2, np.int8), "k.int8_v2_scales": X}, "Upgrade mpjax"),
    ],
)
def test_what_cannot_be_frozen_or_thawed(tensors, cause, tmp_path, capsys):
    save_file(tensors, tmp_path / "in")
    assert command(tmp_path / "in", tmp_path / "out", "nf4") == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_managers_step_restores_into_an_nnx_model(tmp_path, capsys):
    def build(policy):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(64, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs)
        return mpjax.wrap(nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs)), policy)

    extra = {"step": 3, "rate": 0.1, "empty": (), "name": "run"}
    items = {
        "model": ocp.args.StandardSave(nnx.state(build("f32"))),
        "notes": ocp.args.JsonSave([1]),
    }
    with ocp.CheckpointManager(tmp_path / "old") as manager:
        manager.save(7, args=ocp.args.Composite(extra=ocp.args.PyTreeSave(extra), **items))
    assert command(tmp_path / "old", tmp_path / "new", "nf4") == 1
    assert f"such as {tmp_path / 'old' / '7'}" in capsys.readouterr().err
    (tmp_path / "new").mkdir()
    assert command(tmp_path / "old" / "7", tmp_path / "new" / "7", "nf4") == 0
    expected = nnx.state(build("bf16/nf4"))
    args = ocp.args.Composite(
        model=ocp.args.StandardRestore(expected),
        notes=ocp.args.JsonRestore(),
        extra=ocp.args.PyTreeRestore(),
    )
    with ocp.CheckpointManager(tmp_path / "new") as manager:
        restored = manager.restore(manager.latest_step(), args=args)
    assert_same_bits(restored.model, expected)
    assert (restored.notes, restored.extra) == ([1], extra)
    assert command(tmp_path / "old" / "7", tmp_path / "new" / "7", "f16") == 1
    assert "not empty" in capsys.readouterr().err


@pytest.mark.thorough
def test_orbax_is_converted_in_small_batches_from_any_mesh(tmp_path):
    mesh = jax.make_mesh((4,), ("x",))
    tree = [
        jax.device_put(normal(i, 2**19), jax.NamedSharding(mesh, jax.P("x"))) for i in range(16)
    ]
    save_orbax(tree, tmp_path / "in")
    tracemalloc.start()
    status = command(tmp_path / "in", tmp_path / "out", "f64")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status == 0 and peak < 5 * 8 * 2**19
    assert command(tmp_path / "out", tmp_path / "back", "f32") == 0
    restored = load_orbax(tmp_path / "back", tree)
    assert_same_bits(restored, tree)
    assert restored[0].sharding == tree[0].sharding


def test_a_fault_in_an_orbax_folder_leaves_nothing(tmp_path, capsys):
    save_orbax({"b": np.float32([7e4])}, tmp_path / "in")
    assert command(tmp_path / "in", tmp_path / "out", "f16") == 1
    assert "'b' holds a value of size 70000" in capsys.readouterr().err
    for file in (tmp_path / "in").rglob("d/*"):
        file.write_bytes(b"")
    assert command(tmp_path / "in", tmp_path / "out", "bf16") == 1
    assert "Orbax cannot read it" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("homes", "target", "cause"),
    [
        ({"a": "absent.safetensors"}, "out", "its shard absent.safetensors: No such file"),
        ({"a": "model-1.safetensors"}, "out", "disagree on whether that holds 'a'"),
        ({"a": "../model-0.safetensors"}, "out", "not the name of a file beside it"),
        ({}, "in", "never overwritten"),
        ({}, "in/other.index.json", "never overwritten"),
    ],
)
def test_faults_of_shards(homes, target, cause, tmp_path, capsys):
    save_shards({"a": X, "b": X}, tmp_path / "in")
    index = tmp_path / "in" / INDEX
    index.write_text(
        json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | homes})
    )
    before = sorted(tmp_path.rglob("*"))
    assert command(index, tmp_path / target, "f16") == 1
    assert cause in capsys.readouterr().err and sorted(tmp_path.rglob("*")) == before


def test_a_link_is_replaced_and_what_it_points_to_is_not(tmp_path):
    save_file({"w": X}, tmp_path / "in")
    (tmp_path / "blob").write_bytes(b"shared")
    (tmp_path / "out").symlink_to("blob")
    assert command(tmp_path / "in", tmp_path / "out", "bf16", "--force") == 0
    assert (tmp_path / "blob").read_bytes() == b"shared"
    assert load_file(tmp_path / "out")["w"].dtype == jnp.bfloat16


def test_what_a_killed_run_leaves_is_visible_and_goes_with_the_next_run(tmp_path):
    # It ends with no clean-up, as under SIGKILL. The module alone loads far faster than mpjax.
    script = f"""
import os, pathlib, runpy
staging = runpy.run_path({sys.modules[staging.__module__].__file__!r})["staging"]
with staging(pathlib.Path(), "out") as folder:
    (folder / "file").write_bytes(b"half")
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    (left,) = tmp_path.glob("out.*")
    save_file({"w": X}, tmp_path / "in")
    with staging(tmp_path, "running") as running:
        assert command(tmp_path / "in", tmp_path / "out", "bf16") == 0
        assert running.exists() and not left.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def by_path(tree):
    """Nested dictionaries, as a file holds any pytree. Its floats are values that f16 lacks."""
    leaves = {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(getattr(leaf, "dtype", None), np.dtype)
    }
    arrays = {name: np.full(x.shape, 1.0001, x.dtype) for name, x in leaves.items()}
    return traverse_util.unflatten_dict(arrays)


def narrowed(tensors):
    return {name for name, x in tensors.items() if x.dtype == np.float16}


def optimizers():
    """Each that optax has and that needs no argument but a rate, and the wrappers."""
    for module in (optax, optax.contrib):
        for name, make in vars(module).items():
            if not inspect.isfunction(make) or "inject" in name:
                continue
            signature = inspect.signature(make)
            needed = [p.name for p in signature.parameters.values() if p.default is p.empty]
            if "Transformation" in str(signature.return_annotation) and needed in ([], [RATE]):
                yield name, make(*[1e-3] * len(needed))
    yield "injected", optax.inject_hyperparams(optax.adam)(1e-3)
    yield "accumulated", optax.MultiSteps(optax.adam(1e-3), 2)
    yield "averaged", optax.ema(0.9)
    yield "momentum", optax.trace(0.9)
    yield "mechanized", optax.contrib.mechanize(optax.sgd(1.0))
    yield "sam", optax.contrib.sam(optax.sgd(1.0), optax.sgd(1.0))
    yield "scaled", mpjax.loss_scaling("f16/f32")


@pytest.mark.filterwarnings("ignore:Specifying a key", "ignore::DeprecationWarning")
def test_no_optimizers_state_is_rounded_whatever_it_is_saved_as():
    weights = {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}
    states = {f"of_{name}": jax.eval_shape(tx.init, weights) for name, tx in optimizers()}
    assert len(states) > 60
    tree = by_path({"net": weights, **states})
    for result in (mpjax.convert(tree, "f16/f16")[0], F16.cast_to_param(tree)):
        assert narrowed(flat(result)) == {"net.kernel", "net.bias"}


def haiku_statistics():
    def model(x):
        x = hk.SpectralNorm()(hk.Linear(2, with_bias=False)(x))
        return hk.ExponentialMovingAverage(0.9)(hk.BatchNorm(False, False, 0.9)(x, True))

    shapes = jax.eval_shape(hk.transform_with_state(model).init, jax.random.key(0), X[None])
    return shapes, {"0.linear.w"}


def equinox_layers():
    return eqx.nn.Linear(2, 2, False, key=jax.random.key(0)), eqx.nn.BatchNorm(
        2, "batch", channelwise_affine=False, mode="ema"
    )


def nnx_statistics():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(2, use_bias=False, rngs=rngs)
    return {"norm": nnx.state(norm)}, {"norm.scale.value"}


def linen_statistics():
    norm = nn.BatchNorm(False, use_bias=False)
    return jax.eval_shape(norm.init, jax.random.key(0), X[None]), {"params.scale"}


STATISTICS = {
    "linen": linen_statistics,
    "nnx": nnx_statistics,
    "haiku": haiku_statistics,
    "equinox pair": lambda: (eqx.nn.make_with_state(equinox_layers)(), {"0.0.weight"}),
    "equinox index": lambda: (equinox_layers(), {"0.weight"}),
    "beside a model": lambda: ({"model": {"w": X}, "state": {"own": X}}, {"model.w"}),
    "hyperparameters": lambda: (
        {"model": {"w": X}, "opt": optax.inject_hyperparams(optax.adam)(1e-3).init({"w": X})},
        {"model.w"},
    ),
    "weights with such names": lambda: (
        {"state": {"attention": {"key": {"w": X}}, "conv": {"v": X, "g": X}, "0": X}},
        {"state.attention.key.w", "state.conv.v", "state.conv.g", "state.0"},
    ),
}


@pytest.mark.parametrize("library", STATISTICS)
def test_only_weights_are_rounded(converted, library):
    tree, weights = STATISTICS[library]()
    assert narrowed(converted(by_path(tree), "f16")) == weights
    assert narrowed(flat(F16.cast_to_param(by_path(tree)))) == weights


@pytest.mark.parametrize("kind", CODECS)
def test_a_scalar_in_a_file_is_rounded_only_as_a_parameter(kind, tmp_path):
    save, load = CODECS[kind]
    number = np.array(0.999, np.float32)
    save({"a": {"params": {"temperature": number}}, "decay": number}, tmp_path / "in")
    assert command(tmp_path / "in", tmp_path / "out", "f16") == 0
    assert narrowed(flat(load(tmp_path / "out"))) == {"a.params.temperature"}


@pytest.mark.parametrize("kind", ["safetensors", "shards", "msgpack"])
def test_tensor_names_have_limits(kind, tmp_path, capsys):
    names = {"n" * 1024: 0, ".".join("n" * 128): 0, "n" * 1025: 1, ".".join("n" * 129): 1}
    for i, (name, status) in enumerate({**names, "a." * 10**5: 1}.items()):
        CODECS[kind][0]({name: X}, tmp_path / f"in{i}")
        assert command(tmp_path / f"in{i}", tmp_path / f"out{i}", "bf16") == status
        message = capsys.readouterr().err
        assert ("1,024 characters, in 128 parts" in message) == status and len(message) < 500


@pytest.mark.parametrize("depth", [200, 1000, 10**5])
def test_a_file_that_is_nested_too_deep_is_refused(depth, tmp_path, capsys):
    (tmp_path / "in").write_bytes(b"\x81\xa1a" * depth + b"\x80")
    assert command(tmp_path / "in", tmp_path / "out", "bf16") == 1
    assert "128 levels" in capsys.readouterr().err
