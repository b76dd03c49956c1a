"""What a program does, read through JAX's and mpjax's public interfaces."""

import jax
from jax.extend.core import jaxprs_in_params

import mpjax


def loops(fn, *args, kind="scan"):
    """The loops of `fn` as JAX traces it, at any depth and in order."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == kind:
                yield eqn
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(fn)(*args).jaxpr))


def static_report(loss_fn, model, *args):
    """`inspect`'s report, with nothing run."""
    return mpjax.inspect(loss_fn, model, *jax.eval_shape(lambda: args))


def is_fused(report):
    """Whether the model has attention, and all of it is fused."""
    notes = [note for module in report.modules.values() for note in module.attention]
    return bool(notes) and all(note.startswith("fused") for note in notes)


def is_chunked(report):
    return any("run with its loss in chunks" in module.head for module in report.modules.values())
