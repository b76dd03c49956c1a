"""The options after a policy's comma."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import mpjax
from mpjax import get_policy
from mpjax.config import parse_policies


@pytest.mark.parametrize(
    "text",
    [
        "bf16/f32,state=int8,saved=int8",
        " BF16/F32 , Saved = INT8,state=int8, ",
        "mixed_bfloat16,state=int8,rounding=compensated,saved=int8",
        "bf16/f32 state=int8 saved = int8",
        "bf16 / f32; state=int8;saved=int8",
        "state=int8,p=f32,c=bf16,o=f32,saved=int8",
    ],
)
def test_options_are_part_of_the_value_in_any_order_and_spelling(text):
    policy = get_policy(text)
    assert str(policy) == "bf16/f32,saved=int8,state=int8"
    assert policy.options == {"saved": "int8", "state": "int8"}
    assert policy != get_policy("bf16/f32")
    for same in (str(policy), policy.name, pickle.loads(pickle.dumps(policy))):
        assert get_policy(same) is policy


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bf16/f32,stat=int8", "not an option. Did you mean 'state=int8'"),
        ("bf16/f32,state=in8", "Did you mean 'state=int8'"),
        ("p=f32,c=bf16,roundng=nearest", "Did you mean 'rounding=nearest'"),
        ("bf16/f32,state", "takes wide or bf16 or int8"),
        ("bf16/bf16,optimizer=adamw_8bit", "Did you mean 'state=int8'"),
        ("bf16/bf16,paged_adamw_8bit", "Did you mean 'state=int8'"),
        ("bf16/f32,mu_dtype=bfloat16", "Did you mean 'state=bf16'"),
        ("bf16/f32,gradient_dtype=bf16", "Did you mean 'grads=bf16'"),
        ("bf16/bf16,stochastic_rounding=true", "Did you mean 'rounding=stochastic'"),
        ("bf16/f32,fuse=true", "Did you mean 'fuse=on'"),
        ("bf16/f32,state=fp32", "Did you mean 'state=wide'"),
        ("bf16/f32,state=f16", "not 'f16'.$"),
        ("bf16/f32,state=int4", "not 'int4'.$"),
        ("bf16/f32,saved=fp8", "not 'fp8'.$"),
        ("bf16/f32,kv_cache=int8", "not an option. There is budget="),
        ("bf16/f32,budget=1.5", "a number from 0 to 1"),
        ("bf16/f32,budget=-0", "a number from 0 to 1"),
        ("bf16/f32,budget=nan", "a number from 0 to 1"),
        ("bf16/f32,budget", "a number from 0 to 1"),
        ("bf16/f32,budget=70GiB", "call mpjax.fit_memory"),
        ("bf16/f32,budgt=0.5", "'budget=0' to 'budget=1'"),
        ("bf16/f32,remat=full", "'budget=0' to 'budget=1'"),
        ("bf16/f32,lean=true", "the word 'lean', by itself"),
        ("bf16/f32,laen", "the word 'lean'"),
        ("lean", "Put a policy first"),
        ("f16/f32,loss_scale=0", "a keyword of mpjax.optimizer"),
        ("bf16/f32,state=int8,state=bf16", "twice"),
        ("state=int8", "Put a policy first"),
        ("bf16,state=int8", "Write 'bf16/f32'"),
    ],
)
def test_a_bad_option_says_what_to_write(text, message):
    with pytest.raises(ValueError, match=message):
        get_policy(text)


def test_equal_budgets_make_one_policy():
    spellings = ("budget=0.50", "Budget = .5", "budget=5e-1")
    assert {str(get_policy(f"bf16/f32,{each}")) for each in spellings} == {"bf16/f32,budget=0.5"}
    assert [get_policy(f"bf16/f32,budget={n}.0").options["budget"] for n in (0, 1)] == ["0", "1"]


@pytest.mark.parametrize("text", ["fp8/bf16,lean", "fp8/bf16 LEAN", "lean,p=bf16,c=fp8"])
def test_lean_prints_as_its_five_options(text):
    options = "grads=bf16,rounding=stochastic,saved=int8,state=int8,stream=bf16"
    assert str(get_policy(text)).partition(",")[2] == options


def test_an_option_beside_lean_wins():
    policy = get_policy("bf16/bf16,state=bf16,lean,stream=wide,saved=default")
    assert policy.options == {"grads": "bf16", "rounding": "stochastic", "state": "bf16"}
    assert list(parse_policies("bf16/bf16,lean,f16/f32")) == [
        get_policy("bf16/bf16,lean"),
        get_policy("f16/f32"),
    ]


def test_the_optimizer_follows_the_options_and_a_keyword_wins():
    def layout(policy, **keywords):
        tx = mpjax.optimizer(optax.adam(1e-3), policy, **keywords)
        return jax.eval_shape(tx.init, jax.ShapeDtypeStruct((64, 64), jnp.bfloat16))

    lean = "bf16/bf16,state=int8,rounding=stochastic"
    assert layout(lean) == layout("bf16/bf16", state="int8", rounding="stochastic")
    assert layout(lean, state=None, rounding="compensated") == layout("bf16/bf16") != layout(lean)


def test_a_rule_cannot_set_an_option_of_the_optimizer():
    with pytest.raises(ValueError, match="whole model"):
        mpjax.wrap(nn.Dense(2), "bf16/f32", {"**": "bf16/bf16,state=int8"})


@pytest.mark.parametrize("space", [",", " ", "; "])
def test_in_a_sweep_an_option_belongs_to_the_policy_before_it(space):
    sweep = parse_policies(
        f"bf16/bf16{space}state=int8,f16/f32,p=f32,c=bf16{space}rounding=nearest"
    )
    assert list(map(str, sweep)) == [
        "bf16/bf16,state=int8",
        "f16/f32",
        "bf16/f32/bf16,rounding=nearest",
    ]
