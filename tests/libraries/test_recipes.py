"""The manual's recipes as whole programs. Each runs where its framework is installed."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import mpjax

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),  # Theirs, of JAX's old names.
]


@pytest.fixture
def key():
    return jax.random.key(0)


def test_a_scan_decodes_from_a_bf16_cache(key):
    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(100, 32)(tokens)
            x += nn.MultiHeadAttention(2, decode=True, name="attention")(x)
            return nn.Dense(100)(x)

    model = mpjax.wrap(Decoder(), "bf16/bf16")
    variables = jax.jit(model.init)(key, jnp.zeros((1, 16), int))  # Room for 16 tokens.
    assert variables["cache"]["attention"]["cached_key"].dtype == jnp.bfloat16

    @jax.jit
    def decode(variables, first):
        def step(carry, _):
            token, cache = carry
            logits, cache = model.apply({**variables, **cache}, token, mutable="cache")
            return (logits.argmax(-1), cache), token

        return jax.lax.scan(step, (first, {"cache": variables["cache"]}), length=16)[1]

    assert decode(variables, jnp.array([[7]])).shape == (16, 1, 1)


def test_grpo_learns_and_its_passes_agree(key):
    class Actor(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            return nn.Dense(64)(nn.gelu(nn.Dense(64)(nn.Embed(64, 32)(tokens))))

    policy, prompts = "f16/f32", jnp.zeros(64, int)
    actor = mpjax.wrap(Actor(), policy)
    params = jax.jit(actor.init)(key, prompts)
    reference, _ = mpjax.convert(params, "f16/f16")  # It never trains, so 16 bits will do.
    tx = mpjax.optimizer(optax.adam(1e-2), policy)
    opt_state = tx.init(params)

    def sample(params, key):
        def draw(token, key):
            token = jax.random.categorical(key, actor.apply(params, token))
            return token, token

        return jnp.vstack([prompts, jax.lax.scan(draw, prompts, jax.random.split(key, 8))[1]]).T

    def log_probs(params, tokens):
        logits = actor.apply(params, tokens[:, :-1])
        return -optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])

    @jax.jit
    def collect(params, reference, key):
        tokens, score = sample(params, key), mpjax.autocast(log_probs, policy)
        rewards = (tokens[:, 1:] % 2).mean(1, keepdims=True)  # The task is to write odd tokens.
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        return rewards.mean(), (tokens, advantages, score(params, tokens), score(reference, tokens))

    def grpo_loss(params, tokens, advantages, old, of_reference):
        new = log_probs(params, tokens)
        ratio, drift = jnp.exp(new - old), of_reference - new
        gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
        return (0.01 * (jnp.expm1(drift) - drift) - gain).mean(), abs(ratio - 1).max()

    @jax.jit
    def learn(params, opt_state, batch):
        grads, mismatch = mpjax.grad(grpo_loss, opt_state, has_aux=True)(params, *batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, mismatch

    for round_key in jax.random.split(key, 30):
        reward, batch = collect(params, reference, round_key)
        params, opt_state, mismatch = learn(params, opt_state, batch)
        assert mismatch < 0.005  # The weights had not moved, so the ratio should be 1.
        params, opt_state, _ = learn(params, opt_state, batch)
    assert reward > 0.9  # Chance is 0.5.


def test_a_keras_model_trains_in_f16(key, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Keras writes its settings there.
    import keras

    keras.utils.set_random_seed(0)
    hidden = [
        keras.layers.Dense(64, "gelu"),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.1),
    ]
    net = keras.Sequential([keras.Input((32,)), *hidden, keras.layers.Dense(32)])
    weights = [variable.value for variable in net.trainable_variables]
    state = [variable.value for variable in net.non_trainable_variables]  # Statistics and seeds.

    forward = mpjax.autocast(functools.partial(net.stateless_call, training=True), "f16/f32")
    tx = mpjax.optimizer(optax.adam(1e-2), "f16/f32")
    opt_state = tx.init(weights)

    def loss_fn(weights, state, x):
        y, state = forward(weights, state, x)
        return ((y - jnp.sin(x)) ** 2).mean(), state

    @jax.jit
    def step(weights, state, opt_state, x):
        differentiate = mpjax.value_and_grad(loss_fn, opt_state, has_aux=True)
        (loss, state), grads = differentiate(weights, state, x)
        updates, opt_state = tx.update(grads, opt_state, weights)
        return optax.apply_updates(weights, updates), state, opt_state, loss

    x = jax.random.normal(key, (128, 32))
    assert (
        "(tensor<128x32xf16>, tensor<32x64xf16>)"
        in step.lower(weights, state, opt_state, x).as_text()
    )
    for _ in range(200):
        weights, state, opt_state, _ = step(weights, state, opt_state, x)

    variables = net.trainable_variables + net.non_trainable_variables
    for variable, value in zip(variables, weights + state, strict=True):
        variable.assign(value)  # Back into the model, for predict and save.
    assert ((net(x) - jnp.sin(x)) ** 2).mean() < 0.1 * (jnp.sin(x) ** 2).mean()


def test_a_hugging_face_model_generates_as_in_f32():
    if not pytest.importorskip("transformers").__version__ < "5":
        pytest.skip("transformers 5 has no Flax models")
    from transformers import AutoTokenizer, FlaxAutoModelForCausalLM

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    gpt2 = FlaxAutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ids = tokenizer("The capital of France is", return_tensors="np").input_ids

    def generate(params, ids):
        end = tokenizer.eos_token_id
        return gpt2.generate(ids, params=params, max_new_tokens=8, pad_token_id=end).sequences

    in_f32 = jax.jit(generate)(gpt2.params, ids)

    policy = mpjax.get_policy("bf16/bf16")
    gpt2._module = mpjax.wrap(gpt2.module, policy)  # `module` has no setter.
    gpt2.params = policy.cast_to_param(gpt2.params)
    assert (jax.jit(generate)(gpt2.params, ids) == in_f32).all()
    assert {x.dtype.name for x in jax.tree.leaves(gpt2.init_cache(1, 8)) if x.ndim} == {"bfloat16"}


def test_maxtext_takes_a_gradient():
    pytest.importorskip("maxtext")
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train.train import loss_fn
    from maxtext.utils.model_creation_utils import from_config

    sizes = {"base_emb_dim": 64, "base_mlp_dim": 128, "base_num_decoder_layers": 2, "head_dim": 16}
    options = {"dtype": "float32", "attention": "dot_product", "skip_jax_distributed_system": True}
    config = pyconfig.initialize(
        [""], run_name="tiny", enable_checkpointing=False, **sizes, **options
    )
    model = mpjax.wrap(from_config(config, rngs=nnx.Rngs(0)), "bf16/f32")
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    opt_state = mpjax.optimizer(optax.adamw(1e-3), "bf16/f32").init(params)

    def loss_of(params, batch):
        return loss_fn(nnx.merge(graph, params, rest, copy=True), config, batch, None, None)[0]

    names = "inputs", "inputs_position", "inputs_segmentation", "targets", "targets_segmentation"
    batch = dict.fromkeys(names, jnp.ones((2, 64), jnp.int32))
    loss, grads = jax.jit(mpjax.value_and_grad(loss_of, opt_state))(params, batch)
    assert jnp.isfinite(loss) and jnp.isfinite(optax.tree.norm(grads))


def test_levanter_takes_a_gradient(key):
    pytest.importorskip("levanter")
    import haliax as hax
    from levanter.layers.attention import AttentionBackend
    from levanter.models.llama import LlamaConfig, LlamaLMHeadModel
    from levanter.models.lm_model import LmExample, compute_next_token_loss

    sizes = {"hidden_dim": 64, "intermediate_dim": 128, "num_heads": 2, "num_kv_heads": 2}
    config = LlamaConfig(seq_len=64, num_layers=2, attn_backend=AttentionBackend.VANILLA, **sizes)
    llama = mpjax.wrap(LlamaLMHeadModel.init(hax.Axis("vocab", 256), config, key=key), "bf16/f32")
    opt_state = mpjax.optimizer(optax.adamw(1e-3), "bf16/f32").init(llama)

    @jax.jit
    def gradients(llama, opt_state, example):
        return mpjax.grad(lambda m: compute_next_token_loss(m, example).scalar(), opt_state)(llama)

    grads = gradients(llama, opt_state, LmExample.causal(hax.arange(config.Pos)))
    assert jnp.isfinite(optax.tree.norm(grads))


def test_big_vision_takes_a_gradient(key):
    pytest.importorskip("big_vision")
    from big_vision import utils
    from big_vision.models import vit

    images, labels = jnp.ones((2, 96, 96, 3)), jnp.eye(2, 10)
    model = mpjax.wrap(vit.Model(10, variant="Ti/16", scan=True), "bf16/f32")
    params = jax.jit(model.init)(key, images)["params"]
    opt_state = mpjax.optimizer(optax.adamw(1e-3), "bf16/f32").init(params)

    def loss_fn(params):
        logits, _ = model.apply({"params": params}, images, train=True)
        return utils.sigmoid_xent(logits=logits, labels=labels)

    loss, grads = jax.jit(mpjax.value_and_grad(loss_fn, opt_state))(params)
    assert jnp.isfinite(loss) and jnp.isfinite(optax.tree.norm(grads))


def test_an_f16_state_keeps_a_wave_but_not_one_on_an_offset():
    def diffuse(u):
        return u + 0.25 * jnp.convolve(jnp.pad(u, 1, "wrap"), jnp.array([1.0, -2.0, 1.0]), "valid")

    def simulate(step, u):
        return jax.lax.fori_loop(0, 100, lambda _, u: step(u), u)

    wave = jnp.sin(jnp.arange(64) * jnp.pi / 16)
    exact = simulate(diffuse, wave)
    step = mpjax.autocast(diffuse, "f32/f16")
    assert abs(simulate(step, wave.astype(jnp.float16)) - exact).max() < 0.01
    assert abs(simulate(step, (300 + wave).astype(jnp.float16)) - (300 + exact)).max() > 0.3


def test_a_solver_takes_rounding_for_error(key):
    pytest.importorskip("diffrax")
    import diffrax

    weights = jax.random.normal(key, (2, 64, 64)) / 8
    start = jax.random.normal(jax.random.key(1), (64,))

    def field(t, y, weights):
        return jnp.tanh(y @ weights[0]) @ weights[1]

    def count_steps(policy, tolerance):
        term = diffrax.ODETerm(mpjax.autocast(field, policy))
        control = diffrax.PIDController(rtol=tolerance, atol=tolerance)
        solution = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, 1.0, None, start, weights, stepsize_controller=control
        )
        return solution.stats["num_steps"]

    count_steps = jax.jit(count_steps, static_argnums=0)
    assert count_steps("bf16/f32", 1e-6) > 10 * count_steps("bf16/f32", 1e-3)


def test_jet_gives_a_fourth_derivative_in_f16(key):
    from jax.experimental.jet import jet

    layers = list(jax.random.normal(key, (2, 32, 32)) / 6)

    def network(layers, x):
        return jnp.tanh(jnp.sin(x * jnp.linspace(0, 2, 32)) @ layers[0]) @ layers[1]

    def fourth(network, x):
        direction = [jnp.ones_like(x), *[jnp.zeros_like(x)] * 3]
        return jet(lambda x: network(layers, x), (x,), (direction,))[1][3]

    points = jnp.linspace(0, 1, 16)[:, None]
    narrow = mpjax.autocast(network, "f16/f32")
    found, exact = (jax.jit(fourth, static_argnums=0)(f, points) for f in (narrow, network))
    assert jnp.linalg.norm(found - exact) < 0.005 * jnp.linalg.norm(exact)
