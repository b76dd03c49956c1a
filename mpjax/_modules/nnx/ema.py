"""Refuses an `nnx.EMA` of 16-bit parameters, which would keep their dtype and stall."""

import inspect

from flax import nnx

from mpjax._policy.leaves import is_float_array


def refuse_narrow_ema(model: nnx.Module) -> None:
    """Raises if `nnx.EMA` is reading `model` to copy it. It has no hook, so the stack tells."""
    own = inspect.currentframe()
    frame = own and own.f_back
    while frame and frame.f_code is not nnx.EMA.__init__.__code__:
        if frame.f_code is refuse_narrow_ema.__code__:  # The reading below.
            return
        frame = frame.f_back
    if frame is None:
        return
    is_averaged = nnx.filterlib.to_predicate(nnx.All(nnx.Param, frame.f_locals.get("only", ...)))
    for path, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.Variable) and is_averaged(path, node):
            value = node.get_raw_value()
            if is_float_array(value) and value.dtype.itemsize == 2:
                raise ValueError(
                    f"nnx.EMA would keep {'/'.join(map(str, path))!r} in {value.dtype}, in which a "
                    "running average stalls. Write nnx.EMA(mpjax.master_weights(model), decay), "
                    "and ema.update(mpjax.master_weights(model, optimizer))."
                )
