"""Per-module rules. The model's matmuls run as: router, mlp, router, mlp, head."""

import flax.linen as nn
import jax
import pytest
from flax import nnx

import mpjax
from mpjax._modules.globs import Glob, escape_path
from mpjax._modules.wrapping import plan_of
from tests.modules.families import LINEN, NNX
from tests.modules.helpers import X, abstract_init, dtypes, matmul_modules, matmuls
from tests.zoo import linen_models, nnx_models

WIDE, NARROW = "f32/f32", "bf16/bf16"


@pytest.fixture(params=[LINEN, NNX], ids=["linen", "nnx"])
def family(request):
    return request.param


def assert_precisions(built, expected):
    """`expected` has a w for each matmul that is computed and stored wide, and an n for others."""
    assert matmuls(*built.run) == [{"w": "f32", "n": "bf16"}[c] for c in expected]
    assert built.storage == [{"w": "float32", "n": "bfloat16"}[c] for c in expected]


CASES = {
    "exact path": (lambda f: {"head": WIDE}, "nnnnw"),
    "all inside": (lambda f: {f"{f.blocks}1": WIDE}, "nnwwn"),
    "glob": (lambda f: {f"{f.blocks}*/router": WIDE}, "wnwnn"),
    "any depth": (lambda f: {"**/mlp": WIDE, "**/head": WIDE}, "nwnww"),
    "class": (lambda f: {f.Block: WIDE}, "wwwwn"),
    "the root": (lambda f: {"": WIDE, "head": NARROW}, "wwwwn"),
    "innermost wins": (lambda f: {f"{f.blocks}0": NARROW, f.Dense: WIDE}, "wwwww"),
    "path beats glob": (lambda f: {"**/mlp": WIDE, f"{f.blocks}0/mlp": NARROW}, "nnnwn"),
    "glob beats class": (lambda f: {f.Dense: WIDE, "**/mlp": NARROW}, "wnwnw"),
    "a tie that agrees": (lambda f: {"h*": WIDE, "*d": "float32"}, "nnnnw"),
}


@pytest.mark.parametrize(("rules", "expected"), CASES.values(), ids=CASES)
def test_rules_govern_compute_and_storage(family, rules, expected):
    assert_precisions(family.build(NARROW, rules(family)), expected)


def test_order_never_matters(family):
    rules = {"**/mlp": WIDE, family.Block: NARROW, "head": WIDE}
    forward, backward = (family.build(NARROW, dict(r)) for r in (rules, reversed(rules.items())))
    assert plan_of(forward.model) == plan_of(backward.model)


def test_rules_hold_in_the_backward_pass(family):
    forward, inputs = family.build("bf16/f32", {"head": WIDE}).run
    found = matmuls(jax.value_and_grad(lambda inputs: (forward(inputs) ** 2).sum()), inputs)
    assert found.count("f32") == 3 and set(found) == {"f32", "bf16"}


@pytest.mark.parametrize("index", range(2))
def test_a_cached_trace_keeps_no_siblings_rule_or_path(family, index):
    block, blocks = family.cached_blocks[index], family.blocks
    for ruled, expected in [(0, "nwnnn"), (1, "nnnwn"), (1, "nnnwn")]:
        built = family.build(NARROW, {f"{blocks}{ruled}/mlp": WIDE}, block)
        assert sorted(matmuls(*built.run)) == ["bf16"] * 4 + ["f32"]
        assert built.storage == [{"w": "float32", "n": "bfloat16"}[c] for c in expected]
    paths = [f"{blocks}{i}/{name}" for i in range(2) for name in ("router", "mlp")]
    assert matmul_modules(*family.build(NARROW, None, block).run) == [*paths, "head"]


def test_a_rule_covers_a_submodule_that_is_called_past_it():
    model = mpjax.wrap(linen_models.Autoencoder(), NARROW, {"encoder": WIDE})
    variables = abstract_init(model, X)
    assert matmuls(lambda v: model.bind(v).encoder(X), variables) == ["f32"] * 2
    stack = mpjax.wrap(nnx_models.abstract(nnx_models.Stack), NARROW, {"blocks": WIDE})
    assert matmuls(lambda m: m.blocks[0].mlp(X), stack) == ["f32"]


def test_a_tied_head_computes_under_its_own_rule():
    class Head(nn.Module):
        embed: nn.Module

        def __call__(self, x):
            return self.embed.attend(x)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            embed = nn.Embed(16, 16, name="embed")
            return Head(embed, name="head")(embed.attend(x))

    model = mpjax.wrap(Model(), NARROW, {"head": WIDE})
    assert matmuls(model.apply, abstract_init(model, X), X) == ["bf16", "f32"]


def test_what_nnx_modules_share_is_stored_widest_and_follows_its_caller():
    original = nnx_models.abstract(nnx_models.Stack)
    original.blocks[1].mlp = original.blocks[0].mlp
    model = mpjax.wrap(original, NARROW, {"blocks/1": WIDE})
    assert dtypes(model.blocks[0].mlp) == {"float32"}
    assert matmuls(lambda m: m.features(X), model) == ["bf16", "bf16", "f32", "f32"]
    by_alias = mpjax.wrap(original, NARROW, {"blocks/1/mlp": WIDE})
    assert matmuls(lambda m: m.features(X), by_alias) == ["bf16", "f32", "bf16", "f32"]


def test_a_submodules_rules_start_at_it_and_may_wait_for_a_later_call():
    class Host(nn.Module):
        rules: dict

        @nn.compact
        def __call__(self, x):
            model = mpjax.wrap(linen_models.Autoencoder(), NARROW, self.rules)
            return model.encode(model.decode(x))

    model = Host({"encoder/mlp": WIDE})
    variables = abstract_init(model, X)
    assert matmuls(model.apply, variables, X) == ["bf16"] * 4 + ["f32", "bf16"]
    with pytest.raises(ValueError, match="matches no module"):
        abstract_init(Host({"encodr/mlp": WIDE}), X)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"head/kernel": WIDE}, "nnnnw"),
        ({"head/*": WIDE}, "nnnnw"),
        ({"**/mlp/kernel": WIDE, "**/mlp": NARROW}, "nwnwn"),
        ({"**/kernel": WIDE, "head/kernel": NARROW}, "wwwwn"),
    ],
    ids=str,
)
def test_a_rule_for_a_parameter_sets_its_storage_alone(family, rules, expected):
    built = family.build(NARROW, rules)
    assert built.storage == [{"w": "float32", "n": "bfloat16"}[c] for c in expected]
    assert set(matmuls(*built.run)) == {"bf16"}


@pytest.mark.parametrize("glob", ["**", "**/*", "blocks**"])
def test_a_glob_over_modules_does_not_take_their_parameters_from_an_inner_rule(family, glob):
    built = family.build("bf16/f32", {glob: NARROW, f"{family.blocks}0/mlp": WIDE, "head": NARROW})
    assert_precisions(built, "nwnnn")


@pytest.mark.parametrize(("key", "expected"), [("table", "float32"), ("*", "bfloat16")])
def test_a_top_level_parameter_goes_by_its_name(key, expected):
    class Positions(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(x + self.param("table", nn.initializers.zeros, 16))

    params = abstract_init(mpjax.wrap(Positions(), NARROW, {key: WIDE}), X)["params"]
    assert params["table"].dtype == expected


def test_the_nearest_variable_type_wins_and_a_path_beats_it():
    layer = nnx.eval_shape(lambda: nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0)))
    rules = {nnx.Param: NARROW, nnx.LoRAParam: WIDE, "**/lora_b": NARROW}
    model = mpjax.wrap(layer, WIDE, rules)
    found = [p.dtype for p in (model.kernel, model.lora.lora_a, model.lora.lora_b)]
    assert found == ["bfloat16", "float32", "bfloat16"]
    with pytest.raises(ValueError, match=r"LoRAParam matches no.*classes are Param"):
        mpjax.wrap(
            nnx.eval_shape(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0))), WIDE, {nnx.LoRAParam: WIDE}
        )
    with pytest.raises(TypeError, match=r"nnx\.Param"):
        mpjax.wrap(layer, WIDE, {nnx.BatchStat: NARROW})


def test_a_tie_raises(family):
    with pytest.raises(ValueError, match=r"'\*d' \(f32/f32\) and 'h\*' .* at 'head'.*exact path"):
        family.build(NARROW, {"h*": NARROW, "*d": WIDE})


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("haed", "nearest paths are 'head'"),
        ("mlp", r"Write '\*\*/mlp'"),
        ("head/kernal", "'head/kernel'"),
    ],
)
def test_a_path_that_matches_nothing_raises(family, key, advice):
    with pytest.raises(ValueError, match=f"matches no module.*{advice}"):
        family.build(NARROW, {key: WIDE})


def test_a_class_that_matches_nothing_raises(family):
    with pytest.raises(ValueError, match=r"Conv matches no module.*Block"):
        family.build(NARROW, {family.Conv: WIDE})


def test_the_plan_can_be_read_back(family):
    model = family.build(NARROW, {"head": WIDE}).model
    plan = plan_of(model)
    assert plan.policy is mpjax.get_policy(NARROW)
    assert plan.rules_by_key == {"head": mpjax.get_policy(WIDE)}
    assert plan_of(mpjax.wrap(model, plan.policy, plan.rules_by_key)) == plan
    assert plan_of(nn.Dense(1)) is plan_of(nnx.Dropout(0.1)) is plan_of(len) is None


@pytest.mark.parametrize(
    ("glob", "matched", "unmatched"),
    [
        ("*", ["a", "a.b"], ["", "a/b"]),
        ("**", ["", "a", "a/b"], []),
        ("a/**", ["a/b", "a/b/c"], ["a", "ab/c"]),
        ("**/c", ["c", "a/b/c"], ["abc", "c/d"]),
        ("a/**/c", ["a/c", "a/b/b/c"], ["a/bc"]),
        ("a**c", ["ac", "a/b/c"], ["a/b"]),
        ("a?b", ["a_b"], ["a/b", "ab"]),
        ("b_[0-2]", ["b_1"], ["b_3", "b_10"]),
        ("b[!0]c", ["b1c"], ["b0c", "b/c"]),
        ("a.b+", ["a.b+"], ["axb+", "a.bb"]),
    ],
)
def test_globs(glob, matched, unmatched):
    found = [
        p for p in matched + unmatched if Glob.compile(glob).matches(p.split("/") if p else [])
    ]
    assert found == matched


@pytest.mark.parametrize("path", ["a*", "**/b", "a?", "x[0]/y", "[!a]", "]["])
def test_an_escaped_path_is_exact(path):
    glob = Glob.compile(escape_path(path))
    assert glob.is_exact and glob.matches(path.split("/"))
    assert not any(glob.matches([other]) for other in ("aa", "a/b", "x0/y", "b"))
