"""`wrap`, and reading back what a model was wrapped with."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from flax import linen, nnx

from mpjax._modules import linen_module, nnx_module
from mpjax._modules.rules import Plan, read_rules
from mpjax._policy.policy import PolicyLike, get_policy

Module = TypeVar("Module", bound=linen.Module | nnx.Module)


def wrap(
    module: Module, policy: PolicyLike, rules: Mapping[Any, PolicyLike] | None = None
) -> Module:
    """Returns a copy of a linen or NNX module that computes and stores as `policy` says.

    The copy is an instance of the same class, with the same variable paths and metadata, and
    serves wherever the original did. Its results are wide, unless the policy has a third part.
    State other than parameters keeps its dtype, and a running statistic keeps its old value
    where the new one is not finite. Wrapping again replaces the policy and the rules.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp
        >>> layers = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
        >>> model = wrap(layers, "bf16/bf16", rules={"layers_2": "f32/f32"})
        >>> params = model.init(jax.random.key(0), jnp.ones((1, 4)))["params"]
        >>> params["layers_0"]["kernel"].dtype, params["layers_2"]["kernel"].dtype
        (dtype(bfloat16), dtype('float32'))

    Args:
        module: An instance of `flax.linen.Module` or `flax.nnx.Module`. It is left as it was.
        policy: Anything that `get_policy` reads, such as `"bf16/f32"`.
        rules: Maps a glob over module paths, or a module class, to the policy of those modules
            and all inside them. `*` stops at `/` and `**` crosses it. The innermost module's
            match wins; on one module, an exact path beats a glob and a glob beats a class.

    Raises:
        TypeError: If `module` is no Flax module, or `rules` has the wrong form.
        ValueError: If a policy is misspelt, a rule matches nothing, or two rules tie. A linen
            module's paths are known only at `init`, so the last two are raised there.
    """
    family = _family_of(module)
    plan = Plan(get_policy(policy), read_rules(rules, family))
    plan.policy.check_usable()
    _warn_of_unscaled_rules(plan)
    wrap_family = linen_module.wrap if family is linen.Module else nnx_module.wrap
    return wrap_family(module, plan)  # type: ignore[arg-type, return-value]


def plan_of(module: Any) -> Plan | None:
    """The `.policy` and `.rules_by_key` of a result of `wrap`, and None for anything else.

    A submodule of a wrapped model gives None too, since the rules' paths do not start at it.
    """
    placement = linen_module.placement_of(module) or nnx_module.placement_of(module)
    return placement.plan if placement is not None and not placement.path else None


def _family_of(module: Any) -> type:
    for family in (linen.Module, nnx.Module):
        if isinstance(module, family):
            return family
        if isinstance(module, type) and issubclass(module, family):
            raise TypeError(
                f"wrap takes a module, and got the class {module.__name__}. Write "
                f"mpjax.wrap({module.__name__}(...), policy)."
            )
    if callable(module):
        remedy = "For a function or another library's model, write mpjax.autocast(fn, policy)."
    elif isinstance(module, Mapping):
        remedy = "To cast a tree of variables, write mpjax.get_policy(policy).cast_to_param(tree)."
    else:
        remedy = "Write mpjax.wrap(MyModel(...), 'bf16/f32')."
    raise TypeError(
        f"wrap takes a flax.linen or flax.nnx module, and got {type(module).__name__}. {remedy}"
    )


def _warn_of_unscaled_rules(plan: Plan) -> None:
    in_f16 = sorted(str(rule) for rule in plan.rules if rule.policy.needs_loss_scaling)
    if in_f16 and not plan.policy.needs_loss_scaling:
        warnings.warn(
            f"The rules for {', '.join(in_f16)} use f16, in which small gradients underflow, but "
            f"'{plan.policy}' turns no loss scaling on. To train, write "
            f"mpjax.optimizer(inner, '{plan.policy}', loss_scale=True).",
            stacklevel=3,
        )
