"""Compile a scanned decoder for an H100 with each form of attention, and compare it with plain."""

import argparse
import dataclasses
import functools
import sys
import time
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks import compilers, report
from benchmarks.models import Decoder, Workload, rotate
from benchmarks.variants import build

IN_BF16 = ("plain in bf16", "widened")  # These models have `dtype=bfloat16`.
FORMS = ("plain", "sinks", "narrow values", *IN_BF16, "soft-capped")
BASELINES = {"sinks": "plain", "narrow values": "plain", "widened": "plain in bf16"}
TRAFFIC_LIMIT, COMPILE_LIMIT = 1.15, 3


class Layer(Decoder):
    form: str = "plain"

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        norm = functools.partial(nn.RMSNorm, dtype=self.dtype)
        dense = functools.partial(self.dense, use_bias=False)
        y, depth = norm()(x), self.width // self.heads
        depths = depth, depth, depth // 2 if self.form == "narrow values" else depth
        q, k, v = (dense(self.heads * n)(y).reshape(*x.shape[:2], self.heads, n) for n in depths)
        y = self.attend(rotate(q), rotate(k), v, mask)
        x = x + dense(self.width)(y.reshape(*x.shape[:2], -1))
        y = norm()(x)
        hidden = nn.silu(dense(3 * self.width)(y)) * dense(3 * self.width)(y)
        return x + dense(self.width)(hidden), None

    @nn.nowrap
    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
        if self.form == "widened":
            q, k = q.astype(jnp.float32), k.astype(jnp.float32)
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        if self.form == "soft-capped":
            logits = 50 * jnp.tanh(logits / 50)
        logits = jnp.where(mask, logits, -1e30)
        if self.form == "sinks":
            sinks = self.param("sinks", nn.initializers.zeros, (self.heads, 1, 1))
            logits = jnp.concatenate([logits, jnp.broadcast_to(sinks, (*logits.shape[:3], 1))], -1)
        weights = jax.nn.softmax(logits)[..., : k.shape[1]]
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


class Model(Decoder):
    form: str = "plain"

    @nn.nowrap
    def layers(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        stack = nn.scan(
            nn.remat(Layer, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.depth,
        )
        layers = stack(self.width, self.heads, 1, self.classes, form=self.form, dtype=self.dtype)
        return layers(x, mask)[0]


@dataclasses.dataclass(frozen=True)
class Compiled:
    figures: compilers.Figures
    seconds: float  # Of CPU time, from tracing on.


def compile_step(form: str, variant: str = "bf16/f32") -> Compiled:
    model = Model(1024, 16, 12, 8192, form=form, dtype=jnp.bfloat16 if form in IN_BF16 else None)
    training = build(Workload(model, (2, 4096)), variant)
    arguments, start = training.abstract_arguments(), time.process_time()
    step = compilers.compile_for("h100", training.step, *arguments)
    seconds = time.process_time() - start
    return Compiled(compilers.figures("h100", step), seconds)


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    compilers.confine_to_cpu()
    results = {form: compile_step(form) for form in FORMS}
    unwrapped, plain = compile_step("soft-capped", "f32"), results["plain"].figures
    rows = [
        [
            form,
            report.with_ratio(each.figures.memory / 2**20, plain.memory / 2**20),
            report.with_ratio(each.figures.cost / 2**30, plain.cost / 2**30, ".1f"),
            f"{each.seconds:.1f}",
        ]
        for form, each in {**results, "soft-capped, unwrapped": unwrapped}.items()
    ]
    header = ["attention", "memory, MiB", "traffic, GiB", "CPU seconds to compile"]
    verdicts = []
    for form, baseline in BASELINES.items():
        ratio = results[form].figures.cost / results[baseline].figures.cost
        verdicts.append(report.at_most(f"{form}, traffic over {baseline}", ratio, TRAFFIC_LIMIT))
    ratio = results["soft-capped"].seconds / unwrapped.seconds
    verdicts.append(
        report.at_most("soft-capped, compile time over unwrapped", ratio, COMPILE_LIMIT)
    )
    return report.show(report.versions(), report.table(header, rows), *verdicts)


if __name__ == "__main__":
    sys.exit(main())
