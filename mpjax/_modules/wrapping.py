"""`wrap`, `unwrap`, and reading back what a model was wrapped with."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from mpjax._modules import libraries
from mpjax._modules.placement import is_root
from mpjax._modules.rules import Plan, make_plan
from mpjax._policy.policy import PolicyLike

Module = TypeVar("Module")


def wrap(
    module: Module, policy: PolicyLike, rules: Mapping[Any, PolicyLike] | None = None
) -> Module:
    """Returns a copy of a model that computes and stores as `policy` says.

    The copy is an instance of the same class, with the same variable paths and metadata, and
    serves wherever the original did. Its results are wide, unless the policy has a third part.
    State other than parameters keeps its dtype, and a running statistic keeps its old value
    where the new one is not finite. Wrapping again replaces the policy and the rules, but a
    submodule that was wrapped by itself keeps its own.

    linen's `init` runs wide. A new KV cache starts in bf16 if linen shows that the call only copies
    and rounds it, or elsewhere if it is a key beside a value, all zeros. It is weakly typed, and
    comes back in f32 from a call that does arithmetic on it, so a running sum does not stall.
    Equinox layers that a method stacks or swaps as pytrees need the same rules.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp
        >>> layers = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
        >>> model = wrap(layers, "bf16/bf16", rules={"layers_2": "f32/f32"})
        >>> params = model.init(jax.random.key(0), jnp.ones((1, 4)))["params"]
        >>> params["layers_0"]["kernel"].dtype, params["layers_2"]["kernel"].dtype
        (dtype(bfloat16), dtype('float32'))

    Args:
        module: A linen, NNX or Equinox module, or what one of Haiku's transforms returns. It is
            left as it was.
        policy: Anything that `get_policy` reads, such as `"bf16/f32"`.
        rules: Maps a glob over module paths, or a module class, to the policy of those modules
            and all inside them. `*` stops at `/` and `**` crosses it. The innermost module's
            match wins; on one module, an exact path beats a glob and a glob beats a class.

    Raises:
        TypeError: If `module` is none of these, or `rules` has the wrong form.
        ValueError: If a policy is misspelt, a rule matches nothing, or two rules tie. Paths in
            linen and Haiku are known only at `init`, so the last two are raised there.
    """
    adapter = libraries.adapter_for(module) or _refuse(module)
    return adapter.wrap(module, make_plan(policy, rules, adapter.FAMILY))


def unwrap(model: Module) -> Module:
    """Returns a wrapped model as its author's class, in a copy that needs no mpjax to run or load.

    Submodules that were wrapped by themselves are unwrapped too. An NNX or Equinox model's
    parameters come back in f32 or wider, with frozen matrices dequantized. To fold in the
    optimizer's compensation, or to widen the parameters of linen or Haiku, `convert` them to
    `"f32"`.

    Example:
        >>> import flax.linen as nn
        >>> type(unwrap(wrap(nn.Dense(8), "bf16/f32"))) is nn.Dense
        True

    Args:
        model: Anything that `wrap` takes or returns. It is left as it was.

    Raises:
        TypeError: If `model` is no model of linen, NNX, Equinox or Haiku.
    """
    if not (adapter := libraries.adapter_for(model)):
        remedy = (
            "To widen parameters, write mpjax.convert(params, 'f32')."
            if isinstance(model, Mapping)
            else "What autocast returns has the original function as its __wrapped__."
        )
        raise TypeError(
            f"unwrap takes a model that wrap returned, and got {type(model).__name__}. {remedy}"
        )
    return adapter.unwrap(model)


def plan_of(module: Any) -> Plan | None:
    """The `.policy` and `.rules_by_key` of a result of `wrap`, and None for anything else.

    A submodule of a wrapped model gives None too, since the rules' paths do not start at it.
    """
    adapter = libraries.adapter_for(module)
    placement = adapter.placement_of(module) if adapter else None
    return placement.plan if placement and is_root(placement) else None


def _refuse(model: Any) -> NoReturn:
    if isinstance(model, type) and libraries.library_of(model):
        raise TypeError(
            f"wrap takes a module, and got the class {model.__name__}. Write "
            f"mpjax.wrap({model.__name__}(...), policy)."
        )
    if isinstance(model, libraries.classes_in("haiku", "Module")):
        remedy = "For Haiku, write mpjax.wrap(hk.transform(fn), policy), with the module in rules."
    elif callable(model):
        remedy = "For a function or another library's model, write mpjax.autocast(fn, policy)."
    elif isinstance(model, Mapping):
        remedy = "To cast a tree of variables, write mpjax.get_policy(policy).cast_to_param(tree)."
    elif isinstance(model, tuple) and any(map(libraries.is_equinox, model)):
        remedy = "Wrap the model alone. Its state needs no wrapping."
    else:
        remedy = "Write mpjax.wrap(MyModel(...), 'bf16/f32')."
    raise TypeError(
        "wrap takes a flax.linen or flax.nnx module, an Equinox module or a transformed Haiku "
        f"function, and got {type(model).__name__}. {remedy}"
    )
