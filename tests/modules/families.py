"""One model in both families, behind one interface, for the tests that hold for both."""

import types

import flax.linen as nn
import jax
from flax import nnx
from flax.traverse_util import flatten_dict

import mpjax
from tests.modules.helpers import X, abstract_init
from tests.zoo import linen_models, nnx_models


def _build_linen(policy, rules=None, block=linen_models.Block):
    model = mpjax.wrap(linen_models.Stack(block), policy, rules)
    variables = abstract_init(model, X)
    return model, lambda v: model.apply(v, X), variables, variables["params"]


def _build_nnx(policy, rules=None, block=nnx_models.Block):
    original = nnx_models.abstract(lambda rngs: nnx_models.Stack(rngs, block))
    model = mpjax.wrap(original, policy, rules)
    return model, lambda m: m.head(m.features(X)), model, nnx.to_pure_dict(nnx.state(model))


def _with_names(build):
    def named(*args, **kwargs):
        model, forward, inputs, parameters = build(*args, **kwargs)
        kernels = [v for k, v in flatten_dict(parameters).items() if k[-1] == "kernel"]
        # Sorted by name, each block's `mlp` comes before its `router`, which runs first.
        storage = [kernels[i].dtype.name for i in (1, 0, 3, 2, 4)]
        return types.SimpleNamespace(model=model, run=(forward, inputs), storage=storage)

    return named


class _JitBlock(nnx_models.Block):
    __call__ = nnx.jit(nnx_models.Block.__call__)


class _JaxJitBlock(nnx_models.Block):
    __call__ = jax.jit(nnx_models.Block.__call__)


LINEN = types.SimpleNamespace(
    build=_with_names(_build_linen),
    blocks="blocks_",
    Block=linen_models.Block,
    Dense=nn.Dense,
    Conv=nn.Conv,
    cached_blocks=[nn.jit(linen_models.Block), nn.remat(linen_models.Block)],
)
NNX = types.SimpleNamespace(
    build=_with_names(_build_nnx),
    blocks="blocks/",
    Block=nnx_models.Block,
    Dense=nnx.Linear,
    Conv=nnx.Conv,
    cached_blocks=[_JitBlock, _JaxJitBlock],
)
