"""Compile a fully sharded train step for four H100s with no device, and count what crosses them."""

import argparse
import sys
from collections.abc import Iterator, Sequence

import jax

from benchmarks import compilers, hlo, report
from benchmarks.models import SHARDED, Workload
from benchmarks.variants import build

VARIANTS = ("hand-bf16", "bf16/f32", "bf16/f32,grads=bf16")


def compile_sharded(workload: Workload, variant: str) -> jax.stages.Compiled:
    """Every matrix and the batch are cut along their first axis."""
    mesh = jax.sharding.Mesh(compilers.devices("h100"), "data")

    def placed(x: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        is_cut = x.ndim > 1 and x.shape[0] % mesh.size == 0
        return jax.NamedSharding(mesh, jax.P("data") if is_cut else jax.P())

    training = build(workload, variant)
    arguments = training.abstract_arguments()
    shardings = jax.tree.map(placed, arguments)
    step = jax.jit(
        training.step, in_shardings=shardings, out_shardings=(shardings[0], None), donate_argnums=0
    )
    return step.lower(*arguments).compile(compilers.H100_OPTIONS)


def targets(results: dict[str, dict[str, int]]) -> Iterator[str]:
    hand, wide, narrow = (results[variant] for variant in VARIANTS)
    yield report.at_most("bf16/f32 gathers over hand-bf16", wide["gathers"] / hand["gathers"], 1.05)
    share = sum(narrow.values()) / sum(hand.values())
    yield report.at_most("grads=bf16, all collectives over hand-bf16", share, 1.05)


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    compilers.confine_to_cpu()
    results = {v: hlo.collectives(compile_sharded(SHARDED, v).as_text()) for v in VARIANTS}
    rows = [[v, *(f"{n / 2**20:.1f}" for n in sizes.values())] for v, sizes in results.items()]
    table = report.table(["MiB on each device", *results[VARIANTS[0]]], rows)
    return report.show(report.versions(), table, *targets(results))


if __name__ == "__main__":
    sys.exit(main())
