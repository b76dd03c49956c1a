"""Train the two examples under each policy, and compare the loss that they reach with f32's."""

import argparse
import functools
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import mpjax.config
from benchmarks import digits, flags, report
from examples import harness, language_model


class Setting(NamedTuple):
    policy: str
    limit: float | None  # The relative distance from f32's loss that it should keep within.
    options: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return ", ".join([self.policy, *(f"{name}={value}" for name, value in self.options)])


LEAN = [(("state", "int8"),), (("state", "int8"), ("rounding", "stochastic"))]
DIGITS = [
    *(Setting(name, 0.02) for name in ("f32/f16", "f16/f32", "f16/f16", "bf16/f32", "bf16/bf16")),
    *(Setting(name, 0.02) for name in ("f64/f64", "f64/f32", "f64/f16")),
    *(Setting("bf16/bf16", 0.03, options) for options in LEAN),
    Setting("bf16/bf16", None, (("rounding", "nearest"),)),
]
F32 = Setting("f32/f32", None)
LANGUAGE_MODEL = {
    "lean": [Setting("bf16/bf16", 0.01, options) for options in LEAN],
    "memory": [
        Setting(f"bf16/f32,{options}", 0.005)
        for options in ("saved=int8", "grads=bf16", "grads=bf16,saved=int8")
    ],
    "stream": [Setting("bf16/f32,grads=bf16,stream=bf16", 0.002)],
    "scaled": [
        Setting("bf16/f32", None),
        *(Setting(f"{kind}/f32", 0.02) for kind in ("fp8", "fp8-row", "int8", "mxfp8")),
        Setting("mxfp4/f32", None),
        Setting("nvfp4/f32", None),
    ],
}


def digits_distances(family: str, setting: Setting) -> list[float]:
    """At each learning rate, the final loss's relative distance from that with no mpjax."""
    f32 = digits.final_losses(family, None)
    with jax.enable_x64("f64" in setting.policy):
        losses = digits.final_losses(family, setting.policy, **dict(setting.options))
    return [losses[rate] / f32[rate] - 1 for rate in digits.LEARNING_RATES]


@functools.cache
def language_model_runs(setting: Setting, seeds: int, steps: int) -> list[harness.Result]:
    config = mpjax.config.load(language_model.CONFIG) | {"steps": steps}
    train = functools.partial(language_model.train, setting.policy, **dict(setting.options))
    return [train(config=config, seed=seed) for seed in range(seeds)]


def verdict(setting: Setting, distances: Sequence[float]) -> str:
    if setting.limit is None:
        return "none"
    met = all(abs(distance) <= setting.limit for distance in distances)
    return f"{100 * setting.limit:g}%: {report.verdict(met)}"


def digits_rows() -> Iterator[list[str]]:
    f32 = [digits.final_losses(family, None) for family in digits.FAMILIES]
    yield ["f32's loss", *(f"{loss:.4f}" for losses in f32 for loss in losses.values()), ""]
    for setting in DIGITS:
        distances = [d for family in digits.FAMILIES for d in digits_distances(family, setting)]
        yield [str(setting), *(f"{d:+.2%}" for d in distances), verdict(setting, distances)]


def language_model_rows(runs: dict[Setting, list[harness.Result]]) -> Iterator[list[str]]:
    f32 = statistics.fmean(run.loss for run in runs[F32])
    for setting, results in runs.items():
        distance = statistics.fmean(run.loss for run in results) / f32 - 1
        yield [
            str(setting),
            ", ".join(f"{run.loss:.4f}" for run in results),
            f"{distance:+.2%}",
            f"{results[0].bytes_a_parameter:.2f}",
            verdict(setting, [distance]),
        ]


def plot(runs: dict[Setting, list[harness.Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    def smoothed(results: list[harness.Result]) -> tuple[Any, Any]:
        curve = np.mean([run.curve for run in results], axis=0)
        window = max(len(curve) // 20, 1)
        return np.arange(window, len(curve) + 1), np.convolve(curve, [1 / window] * window, "valid")

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, distances = figure.subplots(1, 2)
    _, f32 = smoothed(runs[F32])
    for setting, results in runs.items():
        steps, curve = smoothed(results)
        style = {"color": "black", "linestyle": "--", "zorder": 3} if setting == F32 else {}
        losses.plot(steps, curve, label=str(setting), linewidth=1.2, **style)
        distances.plot(steps, 100 * (curve / f32 - 1), linewidth=1.2, **style)
    losses.set(xlabel="step", ylabel="training loss, moving average")
    distances.set(xlabel="step", ylabel="distance from f32, %")
    losses.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> int:
    studies = ["digits", *LANGUAGE_MODEL]
    steps = mpjax.config.load(language_model.CONFIG)["steps"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--studies", type=flags.some_of(studies), default=studies, help=",".join(studies)
    )
    parser.add_argument("--seeds", type=flags.positive, default=3, help="for the language model")
    parser.add_argument("--steps", type=flags.positive, default=steps, help="likewise")
    parser.add_argument("--plot", type=Path, help="draw its loss curves into this file")
    args = parser.parse_args(argv)

    print(report.machine())
    status = 0
    if "digits" in args.studies:
        columns = [f"{name} {rate:g}" for name in digits.FAMILIES for rate in digits.LEARNING_RATES]
        status |= report.show("", report.table(["digits", *columns, "target"], digits_rows()))
    if settings := [s for study in args.studies for s in LANGUAGE_MODEL.get(study, [])]:
        runs = {s: language_model_runs(s, args.seeds, args.steps) for s in [F32, *settings]}
        header = ["language model", "validation loss", "mean from f32", "B/parameter", "target"]
        status |= report.show("", report.table(header, language_model_rows(runs)))
        if args.plot:
            plot(runs, args.plot)
    return status


if __name__ == "__main__":
    sys.exit(main())
