"""Every model of the tests, benchmarks and examples, as abstract arguments for `inspect`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import mpjax
from benchmarks.models import WORKLOADS, Decoder, ResNet, ScannedDecoder, Workload
from examples import demo, digits, force_field, gpt2, language_model, llama, lora, smollm
from tests.architectures.cases import INPUTS
from tests.zoo import layouts, linen_models, nnx_models
from tests.zoo.families import FAMILIES
from tests.zoo.families import X as LIBRARY_INPUT
from tests.zoo.linen_architectures import SpectralCritic
from tests.zoo.sequence_mixers import MIXERS

KEY = jax.random.key(0)


def _floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def _ids(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def _abstract(tree):
    return jax.eval_shape(lambda tree: tree, tree)


def _mean_square(outputs, _=None):
    return sum(jnp.mean(y**2) for y in jax.tree.leaves(outputs))


def _cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _linen(model, inputs, labels=None):
    criterion = _mean_square if labels is None else _cross_entropy
    variables = functools.cache(lambda: jax.eval_shape(model.init, KEY, inputs))

    def loss(model, variables, inputs, labels):
        mutable = [name for name in variables if name != "params"]
        return criterion(model.apply(variables, inputs, rngs=KEY, mutable=mutable)[0], labels)

    return lambda policy: (loss, mpjax.wrap(model, policy), variables(), _abstract(inputs), labels)


def _nnx(build, inputs, labels=None):
    criterion = _mean_square if labels is None else _cross_entropy
    model = functools.cache(lambda: nnx.eval_shape(lambda: build(nnx.Rngs(0))))

    def loss(model, inputs, labels):
        return criterion(model(inputs), labels)

    return lambda policy: (loss, mpjax.wrap(model(), policy), _abstract(inputs), labels)


def _architecture(architecture, inputs):
    if issubclass(architecture, nnx.Module):
        return _nnx(architecture, inputs)
    return _linen(architecture(), inputs)


def _library(family):
    def arguments(policy):
        run = family(policy)
        return run.loss_fn, run.model, *run.variables, _abstract(LIBRARY_INPUT)

    return arguments


def _benchmark(workload):
    """At an accelerator's sizes, which decide what is fused and chunked, but shallower."""
    shallow = {"stages": (2, 1)} if isinstance(workload.model, ResNet) else {"depth": 2}
    model = workload.model.clone(**{k: v for k, v in shallow.items() if hasattr(workload.model, k)})
    return lambda policy: _linen(model, *jax.eval_shape(workload.batch, KEY))(policy)


def _force_field(policy):
    batch = {"Ra": _floats(416, 3), "Za": _ids(416), "N": _ids(32)}
    batch |= {"idx_i": _ids(4992), "idx_j": _ids(4992)}
    plain = force_field.ForceField(2)

    def loss(model, variables, batch):
        return _mean_square(force_field.with_forces(model.apply)(variables, batch))

    return loss, mpjax.wrap(plain, policy), jax.eval_shape(plain.init, KEY, batch), batch


_TEXT = _ids(8, 512), _ids(8, 512)
_GPT2 = gpt2.GPT2(50257, 1024, 768, 12, 2, 1e-5)
_LLAMA = llama.Llama(llama.Config(49152, 576, 1536, 30, 9, 3, 1e-5, 1e5))
_BENCHMARKS = WORKLOADS["accelerator"] | {
    "grouped": Workload(Decoder(1024, 16, 2, 32000, key_heads=4), (8, 1024)),
    "scanned without checkpoints": Workload(
        ScannedDecoder(1024, 16, 2, 8192, is_checkpointed=False), (8, 1024)
    ),
}

# For each name, a function from a policy to `(loss_fn, model, *args)`.
CATALOG = {
    **{f"architectures/{a.__name__}": _architecture(a, inputs) for a, inputs in INPUTS.items()},
    "architectures/SpectralCritic": _linen(SpectralCritic(), _floats(64, 32, 32, 3)),
    **{f"mixers/{mixer.__name__}": _linen(mixer(), _floats(4, 1024, 256)) for mixer in MIXERS},
    **{f"layouts/{name}": _linen(model, layouts.X) for name, model in layouts.MODELS.items()},
    **{f"libraries/{name}": _library(family) for name, family in FAMILIES.items()},
    **{f"benchmarks/{name}": _benchmark(workload) for name, workload in _BENCHMARKS.items()},
    "modules/linen Stack": _linen(linen_models.Stack(), _floats(4, 16)),
    "modules/linen Autoencoder": _linen(linen_models.Autoencoder(), _floats(4, 16)),
    "modules/linen Noisy": _linen(linen_models.Noisy(), _floats(4, 16)),
    "modules/nnx Stack": _nnx(nnx_models.Stack, _floats(4, 16)),
    "modules/nnx Noisy": _nnx(nnx_models.Noisy, _floats(4, 16)),
    "examples/demo": _linen(demo.Transformer(512, 1), _ids(4, 64), _ids(4, 64)),
    "examples/digits": _linen(digits.Classifier(), _floats(128, 64), _ids(128)),
    "examples/force_field": _force_field,
    "examples/gpt2": _linen(_GPT2, *_TEXT),
    "examples/language_model": _nnx(
        functools.partial(language_model.LanguageModel, 128, 4, 1, 512), *_TEXT
    ),
    "examples/llama": _linen(_LLAMA, *_TEXT),
    "examples/lora": _linen(lora.Adapted(_GPT2.clone(n_layer=1)), *_TEXT),
    "examples/smollm": _linen(_LLAMA.clone(dense=smollm.AdaptedDense), *_TEXT),
}
