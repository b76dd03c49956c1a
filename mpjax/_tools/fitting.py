"""`fit_memory`: the search for the largest budget whose compiled step fits a device."""

import math
import numbers
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import jax

from mpjax._policy.options import OF_LEAN
from mpjax._policy.policy import PolicyLike, PrecisionPolicy, get_policy, variant_of

_MOST_COMPILATIONS = 6
_PREFIXES = "kmgt"


def fit_memory(
    compile_step: Callable[[PrecisionPolicy], jax.stages.Compiled],
    policy: PolicyLike,
    memory: int | str | None = None,
) -> PrecisionPolicy:
    """Returns `policy` with the largest `budget` whose train step fits in a device's memory.

    The peak is the compiler's own figure for one device: the step's arguments, results and
    temporary buffers. It compiles at most six times, and reports each on standard error.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, mpjax
        >>> plain = nn.Sequential([nn.Dense(256), nn.gelu] * 4)
        >>> x = jax.ShapeDtypeStruct((1024, 256), jnp.float32)
        >>> def compile_step(policy):
        ...     model = mpjax.wrap(plain, policy)
        ...     variables = jax.eval_shape(model.init, jax.random.key(0), x)
        ...     step = jax.grad(lambda variables, x: model.apply(variables, x).mean())
        ...     return jax.jit(step).lower(variables, x).compile()
        >>> mpjax.fit_memory(compile_step, "bf16/f32", "1GiB")
        get_policy('bf16/f32,budget=1')

    Args:
        compile_step: Wraps the model under the policy that it is given, and returns the compiled
            step, as `jax.jit(step).lower(*args).compile()` does. Shapes will do for arguments.
        policy: The policy to fit. A budget that it has is replaced.
        memory: Bytes, or text such as `"70GiB"`. By default, what the step's device offers.

    Raises:
        ValueError: If nothing fits, with the least peak and the options that would lower it.
    """
    if not callable(compile_step):
        raise TypeError(
            "Write mpjax.fit_memory(compile_step, policy), where compile_step(policy) returns "
            f"jax.jit(step).lower(*args).compile(). Got a {type(compile_step).__name__} first."
        )
    search = _Search(
        compile_step, get_policy(policy), None if memory is None else _read_bytes(memory)
    )
    low, high = 0.0, 1.0
    if search.fits(high):
        return search.under(high)
    if not search.fits(low):
        raise ValueError(search.why_nothing_fits())
    while len(search.peaks) < _MOST_COMPILATIONS:
        span = search.peaks[high] - search.peaks[low]
        share = (search.limit - search.peaks[low]) / span if 0 < span < math.inf else 0.5
        # The peak rises in steps, so each guess keeps clear of both ends.
        budget = round(low + (high - low) * min(max(share, 0.25), 0.75), 3)
        low, high = (budget, high) if search.fits(budget) else (low, budget)
    return search.under(low)


class _Search:
    """The peak of each budget that was compiled. `limit` is zero until the device is known."""

    def __init__(self, compile_step: Callable, policy: PrecisionPolicy, limit: int | None) -> None:
        self._compile_step, self._policy, self.limit = compile_step, policy, limit or 0
        self.peaks: dict[float, float] = {}

    def under(self, budget: float) -> PrecisionPolicy:
        return variant_of(self._policy, budget=str(budget))

    def fits(self, budget: float) -> bool:
        print(f"fit_memory: compiling {self.under(budget)}", file=sys.stderr, flush=True)
        if (compiled := _compiled(self._compile_step, self.under(budget))) is None:
            self.peaks[budget], is_within = math.inf, False
        else:
            self.peaks[budget], self.limit = _peak(compiled), self.limit or _offered(compiled)
            is_within = self.peaks[budget] <= self.limit and not (budget and _is_squeezed(compiled))
        verdict = f"{'fits' if is_within else 'does not fit'}{self._room}"
        print(f"fit_memory: a peak of {_spelt(self.peaks[budget])} {verdict}", file=sys.stderr)
        return is_within

    @property
    def _room(self) -> str:
        return f" in {_spelt(self.limit)}" if self.limit else ""

    def why_nothing_fits(self) -> str:
        is_unmoved = self.peaks[0] == self.peaks[1] < math.inf
        return (
            f"No budget fits{self._room}: the least peak of '{self._policy}' is "
            f"{_spelt(min(self.peaks.values()))}. To lower it, {'; '.join(_cures(self._policy))}."
            + " No budget changed it: does compile_step wrap the model under it?"
            * is_unmoved
        )


def _is_squeezed(compiled: Any) -> bool:
    """Whether XLA recomputes by itself, as it does to fit a device. That is far slower."""
    return bool(re.search(r"\.remat[\d.]* = ", compiled.as_text() or ""))


def _compiled(compile_step: Callable[..., Any], policy: PrecisionPolicy) -> Any:
    """Returns None if the compiler itself runs out of the device's memory, as a TPU's does."""
    try:
        compiled = compile_step(policy)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    compiled = getattr(compiled, "compiled", compiled)  # As NNX's and Equinox's `jit` hold it.
    if not hasattr(compiled, "memory_analysis"):
        raise TypeError(
            "compile_step must return the compiled step, as jax.jit(step).lower(*args).compile() "
            f"does, and not a {type(compiled).__name__}."
        )
    return compiled


def _peak(compiled: Any) -> int:
    if (plan := compiled.memory_analysis()) is None:
        raise ValueError("This back end's compiler reports no memory. Try budgets by hand.")
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return int(held + plan.temp_size_in_bytes)


def _offered(compiled: Any) -> int:
    """Returns the bytes of the step's smallest device. A CPU's devices share the machine's."""
    shardings = jax.tree.leaves(compiled.output_shardings)
    devices = {device for each in shardings for device in each.device_set} & {*jax.local_devices()}
    if devices and all(device.platform == "cpu" for device in devices) and hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(devices)
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
    if not (limits and all(limits)):
        raise ValueError("The step's device does not say what it offers. Pass memory='70GiB'.")
    return int(min(limits))


def _read_bytes(memory: Any) -> int:
    count = float(memory) if isinstance(memory, numbers.Real) else math.nan
    pattern = rf"\s*(\d[\d_]*\.?\d*(?:e\+?\d+)?)\s*(?:([{_PREFIXES}])(i?)b|b?)\s*"
    if isinstance(memory, str) and (match := re.fullmatch(pattern, memory.lower())):
        power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
        count = float(match[1].replace("_", "")) * (1024 if match[3] else 1000) ** power
    if not 1024 <= count < math.inf:  # A smaller number was meant as gigabytes, or as a share.
        raise ValueError(
            f"memory must be a number of bytes, or text such as '70GiB' or '24GB', not {memory!r}."
        )
    return int(count)


def _spelt(count: float) -> str:
    if count == math.inf:
        return "more than the device has"
    power = min(max(int(math.log(max(count, 1), 1024)), 1), len(_PREFIXES))
    return f"{count / 1024**power:.2f}{_PREFIXES[power - 1].upper()}iB"


def _cures(policy: PrecisionPolicy) -> list[str]:
    lacking = {k: v for k, v in OF_LEAN.items() if policy.options.get(k) != v}
    is_rounded = policy.param_dtype.itemsize == 2
    options = [f"{k}={v}" for k, v in lacking.items() if k != "rounding" or is_rounded]
    cures = [f"add {', '.join(options)} (the word lean stands for all five)"] if options else []
    if policy.options.get("fuse") == "off":
        cures.append("remove fuse=off")
    if policy.param_dtype.itemsize > 2:
        cures.append(f"store the weights in 16 bits, as '{policy.compute_precision}/bf16' does")
    return [*cures, "donate the step's state", "take a smaller batch", "or shard over more devices"]
