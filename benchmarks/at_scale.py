"""Compile a large scanned decoder for H100s with no device, under mpjax and as an expert writes it.

The times are estimates from each kernel's arithmetic and traffic, and not timings.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from benchmarks import compilers, flags, hlo, models, report, roofline
from benchmarks.models import ScannedDecoder, Workload
from benchmarks.variants import build

DECODER = ScannedDecoder(4096, 32, 8, 32768, key_heads=8, hidden=14336)
LEAN = "grads=bf16,stream=bf16"


def _workload(shape: tuple[int, int] = (4, 4096), **changes: Any) -> Workload:
    return Workload(DECODER.clone(**changes), shape, clips=True)


WORKLOADS = {
    "checkpointed": _workload(),
    "no checkpoint": _workload(is_checkpointed=False),
    "matmuls saved": _workload(policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable),
    "long": _workload((1, 32768)),
    "long, no checkpoint": _workload((1, 32768), is_checkpointed=False),
    "width 1024": _workload(
        (16, 512), width=1024, hidden=4096, heads=16, key_heads=4, is_checkpointed=False
    ),
    **{name: models.WORKLOADS["accelerator"][name] for name in ("transformer", "resnet")},
    "64 experts": _workload(
        (2, 4096), width=2048, heads=16, key_heads=4, depth=4, hidden=768, experts=64
    ),
    "small batch": _workload((1, 256), width=2048, heads=16, hidden=8192),
}


class Step(NamedTuple):
    variant: str
    workload: str = "checkpointed"
    cards: int = 1

    def __str__(self) -> str:
        return f"{self.variant}; {self.workload}"


class Cost(NamedTuple):
    """Sizes are in bytes, on each card."""

    seconds: Mapping[str, float]
    temporary: int
    peak: int
    gathered: int

    @property
    def time(self) -> float:
        return sum(self.seconds.values())


class Study(NamedTuple):
    """`limits` has the most that each of our figures may be, over the peer's."""

    peer: Step
    ours: Step
    limits: Mapping[str, float]


STUDIES = {
    "bf16": Study(Step("expert"), Step(f"bf16/f32,{LEAN}"), {"time": 0.99, "temporary": 0.78}),
    "f16": Study(Step("bf16/f32"), Step("f16/f32"), {"time": 1.06, "temporary": 1.03}),
    "fp8": Study(Step("expert-fp8"), Step(f"fp8/f32,{LEAN}"), {"time": 1.0, "temporary": 0.62}),
    "lean": Study(Step("expert"), Step("fp8/bf16,lean,budget=1"), {"time": 0.64, "peak": 0.72}),
    "f32": Study(
        Step("f32/f32", "width 1024"), Step("f32/f16", "width 1024"), {"time": 0.40, "peak": 0.45}
    ),
    "experts": Study(
        Step("expert", "64 experts"),
        Step("bf16/f32", "64 experts"),
        {"time": 0.22, "temporary": 0.45},
    ),
    "sharded": Study(Step("bf16/f32", cards=4), Step("fp8/f32", cards=4), {"gathered": 0.6}),
    "storage": Study(
        Step("f32/f32", "small batch"), Step("f32/f16", "small batch"), {"time": 0.52, "peak": 1.02}
    ),
}


def compile_step(workload: Workload, variant: str, cards: int) -> jax.stages.Compiled:
    """On several cards the batch is sharded, and so is every matrix along its inputs."""
    mesh = jax.sharding.Mesh(compilers.devices("h100")[:cards], "data")

    def placed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_cut = x.ndim > 1 and x.shape[-2] % cards == 0
        spec = jax.P(*[None] * (x.ndim - 2), "data") if is_cut else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    if cards > 1:
        model = workload.model.clone(sharding=jax.NamedSharding(mesh, jax.P("data")))
        workload = dataclasses.replace(workload, model=model)
    training = build(workload, variant, has_cudnn=True)
    arguments = jax.tree.map(placed, training.abstract_arguments())
    return training.step.lower(*arguments).compile(compilers.H100_OPTIONS)


def memory(compiled: jax.stages.Compiled) -> tuple[int, int]:
    """The bytes of the temporary buffers, and of those with the arguments and results."""
    plan = compiled.memory_analysis()
    state = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return plan.temp_size_in_bytes, state + plan.temp_size_in_bytes


@functools.cache
def measure(step: Step) -> Cost:
    compiled = compile_step(WORKLOADS[step.workload], step.variant, step.cards)
    text = compiled.as_text()
    return Cost(roofline.seconds(text), *memory(compiled), hlo.collectives(text)["gathers"])


def table(name: str, costs: Mapping[Step, Cost]) -> str:
    rows = [
        [
            str(step),
            f"{1e3 * cost.time:.1f}",
            " + ".join(f"{1e3 * part:.0f}" for part in cost.seconds.values()),
            *(f"{size / 2**20:.0f}" for size in (cost.temporary, cost.peak, cost.gathered)),
        ]
        for step, cost in costs.items()
    ]
    sizes = (f"{size}, MiB" for size in ("temporary", "peak", "gathered"))
    return report.table([name, "ms", " + ".join(roofline.KINDS), *sizes], rows)


def targets(study: Study, peer: Cost, ours: Cost) -> Iterator[str]:
    for figure, limit in study.limits.items():
        share = getattr(ours, figure) / getattr(peer, figure)
        yield report.at_most(f"{figure} over {study.peer.variant}", share, limit)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--studies", type=flags.some_of(STUDIES), default=list(STUDIES), help=",".join(STUDIES)
    )
    args = parser.parse_args(argv)
    if not compilers.is_installed("h100"):
        parser.error("it needs jax[cuda13], which `make compilers` installs")

    compilers.confine_to_cpu()
    print(report.versions(), "Estimates, with no device: not timings.", sep="\n")
    status = 0
    for name in args.studies:
        study = STUDIES[name]
        costs = {step: measure(step) for step in (study.peer, study.ours)}
        status |= report.show("", table(name, costs), *targets(study, *costs.values()))
    return status


if __name__ == "__main__":
    sys.exit(main())
