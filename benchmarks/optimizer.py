"""What `mpjax.optimizer` holds and what it costs: `python -m benchmarks.optimizer`.

Everything is measured on the transformer with AdamW. `--target h100` or `v5e` reports the memory
that an accelerator's compiler plans, and needs no device.
"""

import argparse
import dataclasses
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.training.dynamic_scale import DynamicScale

import mpjax
from benchmarks import compilers, report, timing
from benchmarks.models import WORKLOADS, Workload
from benchmarks.variants import Training, build

LEAN = {"state": "int8"}
LEANEST = {"state": "int8", "rounding": "stochastic"}
LEANEST_STRING = "f32/f16,state=int8,rounding=stochastic"
STORAGE = {
    "optax, f32": ("f32", None),
    "f16/f32": ("f16/f32", {}),
    "bf16/bf16": ("bf16/bf16", {}),
    "bf16/bf16, state=bf16": ("bf16/bf16", {"state": "bf16"}),
    "bf16/bf16, state=int8": ("bf16/bf16", LEAN),
    "bf16/bf16, state=int8, stochastic": ("bf16/bf16", LEANEST),
    "f16/f16, state=int8": ("f16/f16", LEAN),
    LEANEST_STRING: (LEANEST_STRING, {}),
}


def size_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def memory(workload: Workload, compile_fn: Callable, whole_step: bool) -> str:
    """Bytes a parameter: held between steps, and at the peak of the compiled step."""
    # With a batch this small the activations, which are not the optimizer's, hide nothing.
    workload = dataclasses.replace(workload, shape=(1, 8))
    rows, held = [], {}
    for name, (variant, options) in STORAGE.items():
        print(f"compiling {name}", file=sys.stderr, flush=True)
        training = build(workload, variant, **options or {})
        state, batch = training.abstract_arguments()
        count = sum(leaf.size for leaf in jax.tree.leaves(state.params))
        held[name] = size_of(state) / count
        tx = optax.adamw(1e-3)
        if options is not None:
            tx = mpjax.optimizer(tx, variant, **options)

        def update(params: Any, opt_state: Any, grads: Any, tx: Any = tx) -> Any:
            updates, opt_state = tx.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state

        grads = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, jnp.float32), state.params)
        programs = [(jax.jit(update, donate_argnums=(0, 1)), state.params, state.opt_state, grads)]
        if whole_step:
            programs.append((training.step, state, batch))
        alone, *whole = (compile_fn(*each).memory_analysis() for each in programs)
        peaks = (held[name] + each.temp_size_in_bytes / count for each in whole)
        figures = (held[name], alone.temp_size_in_bytes / count, *peaks)
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    header = ["bytes a parameter", "held", "update's temporaries", "whole step's peak"]
    verdicts = [
        report.at_most(f"bytes held under {name}, against {limit}", held[name] / limit, 1)
        for name, limit in (
            ("bf16/bf16, state=int8", 5.2),
            ("bf16/bf16, state=int8, stochastic", 4.2),
            (LEANEST_STRING, 4.2),
        )
    ]
    return "\n".join([report.table(header[: len(rows[0])], rows), *verdicts])


def with_dynamic_scale(workload: Workload) -> Training:
    """Flax's `DynamicScale` and its skip, on the f32 model."""
    plain, tx = build(workload, "f32"), optax.adamw(1e-3)

    def initialise(key: jax.Array) -> Any:
        state, batch = plain.initialise(key)
        scale = DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(2**15))
        return state._replace(scale=scale), batch

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        logits = workload.model.apply({"params": params}, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def step(state: Any, batch: Any) -> Any:
        scale, finite, loss, grads = state.scale.value_and_grad(loss_fn)(state.params, batch)
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        new = optax.apply_updates(state.params, updates), opt_state
        params, opt_state = optax.tree.where(finite, new, (state.params, state.opt_state))
        return state._replace(params=params, opt_state=opt_state, scale=scale), loss

    return Training(jax.jit(step, donate_argnums=0), initialise)


def race(trainings: dict[str, Training], rounds: int) -> tuple[str, Callable[[str, str], float]]:
    """A table of step times, and the ratio of two entries: its median over the rounds."""
    steppers = {name: timing.stepper(t.step, *t.arguments()) for name, t in trainings.items()}
    seconds = timing.interleave(steppers, rounds)

    def ratio(name: str, baseline: str) -> float:
        pairs = zip(seconds[name], seconds[baseline], strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)

    first = next(iter(seconds))
    rows = [
        [name, f"{1e3 * statistics.median(times):.0f}", f"{ratio(name, first):.3f}"]
        for name, times in seconds.items()
    ]
    return report.table(["step", "median ms", "ratio"], rows), ratio


def scaling(workload: Workload, rounds: int) -> str:
    """In f32 compute, where the step is the same but for the scale. f16 is slower on a CPU."""
    trainings = {
        "no scaling": build(workload, "f32/f32"),
        "dynamic scaling": build(workload, "f32/f32", loss_scale=True),
        "Flax's DynamicScale": with_dynamic_scale(workload),
    }
    table, ratio = race(trainings, rounds)
    against_none = ratio("dynamic scaling", "no scaling")
    against_flax = ratio("dynamic scaling", "Flax's DynamicScale")
    verdicts = [
        report.at_most("dynamic scaling against none", against_none, 1.03),
        report.at_most("dynamic scaling against Flax's", against_flax, 1.0),
    ]
    return "\n".join([table, *verdicts])


def rounding(workload: Workload, rounds: int) -> str:
    trainings = {
        "f32 weights": build(workload, "f32/f32"),
        "bf16, nearest": build(workload, "f32/bf16", rounding="nearest"),
        "bf16, compensated": build(workload, "f32/bf16"),
    }
    table, ratio = race(trainings, rounds)
    verdicts = [
        report.at_most(f"compensated against {name}", ratio("bf16, compensated", name), 1.05)
        for name in ("bf16, nearest", "f32 weights")
    ]
    return "\n".join([table, *verdicts])


def lean(workload: Workload, rounds: int) -> str:
    trainings = {
        "f32 weights": build(workload, "f32/f32"),
        "f16, compensated, dynamic scaling": build(workload, "f32/f16"),
        "bf16, state=int8": build(workload, "f32/bf16", **LEAN),
    }
    return race(trainings, rounds)[0]


def compilation(workload: Workload, rounds: int) -> str:
    """Tracing, lowering and compiling the whole step. Each takes seconds, so rounds are few."""
    plain, leanest = "f32/f16", LEANEST_STRING
    seconds: dict[str, list[float]] = {plain: [], leanest: []}
    for _ in range(min(rounds, 5)):
        for policy, times in seconds.items():
            times.append(timing.compile_step(build(workload, policy)).seconds)
    medians = {policy: statistics.median(times) for policy, times in seconds.items()}
    rows = [[policy, f"{median:.2f}"] for policy, median in medians.items()]
    verdict = report.at_most(f"compiling {leanest}", medians[leanest] / medians[plain], 1.5)
    return "\n".join([report.table(["compilation", "median s"], rows), verdict])


TIMINGS = {"scaling": scaling, "rounding": rounding, "lean": lean, "compilation": compilation}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["memory", *TIMINGS]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--size", choices=list(WORKLOADS), default="cpu")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--target", choices=["h100", "v5e"], help="plan memory for this device")
    parser.add_argument("--update-only", action="store_true", help="do not compile whole steps")
    args = parser.parse_args(argv)
    workload = WORKLOADS[args.size]["transformer"]

    def compile_fn(fn: Any, *arguments: Any) -> jax.stages.Compiled:
        if args.target is None:
            return fn.lower(*arguments).compile()
        return compilers.compile_for(args.target, fn, *arguments)

    if args.target is not None:
        compilers.confine_to_cpu()
        args.parts = ["memory"]
    print(report.machine())
    status = 0
    for part in args.parts:
        if part == "memory":
            status |= report.show("", memory(workload, compile_fn, not args.update_only))
        else:
            status |= report.show("", TIMINGS[part](workload, args.rounds))
    return status


if __name__ == "__main__":
    sys.exit(main())
