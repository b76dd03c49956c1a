"""Time `inspect`, weigh its statistics, and have `tune` cure a planted overflow."""

import argparse
import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from rich.console import Console
from rich.style import Style

import mpjax
from benchmarks import flags, report
from benchmarks.models import WORKLOADS, Workload
from mpjax import config
from mpjax._tools.inspection import unrounded
from mpjax._tools.inspection.reference import probed
from mpjax._tools.inspection.subject import Subject

WIDTH = 16
GAIN = 1e5  # On one layer's weights. The norm after it undoes that, so f32 does not mind.


class LinenBlock(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.RMSNorm(name="norm")(nn.Dense(2 * WIDTH, dtype=self.dtype, name="up")(x))
        return x + nn.Dense(WIDTH, name="down")(jnp.tanh(hidden)) / 4


class LinenStack(nn.Module):
    depth: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index in range(self.depth):
            x = LinenBlock(self.dtype, name=f"blocks_{index}")(x)
        return x


class NnxBlock(nnx.Module):
    def __init__(self, dtype: Any, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, dtype=dtype, rngs=rngs)
        self.norm = nnx.RMSNorm(2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.down(jnp.tanh(self.norm(self.up(x)))) / 4


class NnxStack(nnx.Module):
    def __init__(self, depth: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.List([NnxBlock(dtype, rngs) for _ in range(depth)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return x


def planted(
    family: str, depth: int, layer: int, dtype: Any = None
) -> tuple[Callable, Any, tuple, str]:
    """A loss, a model, its arguments, and the path of the one module with weights beyond f16.

    They overflow in f16 storage, or if the model casts its layers to a `dtype` of f16.
    """
    random = np.random.default_rng(0)
    x = random.standard_normal((8, WIDTH), np.float32)

    def fill(path: Any, leaf: Any) -> np.ndarray:
        names = jax.tree_util.keystr(path, simple=True, separator="_")
        gain = GAIN if f"blocks_{layer}_up_kernel" in names else 1
        values = random.standard_normal(leaf.shape, np.float32)
        return values * np.float32(gain / np.sqrt(len(values)))

    if family == "linen":
        model: Any = LinenStack(depth, dtype)
        variables = jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0), x))
        path = f"blocks_{layer}/up"
        return lambda model, v, x: (model.apply(v, x) ** 2).mean(), model, (variables, x), path
    graph, state = nnx.split(nnx.eval_shape(lambda: NnxStack(depth, dtype, nnx.Rngs(0))))
    model = nnx.merge(graph, jax.tree.map_with_path(fill, state))
    return lambda model, x: (model(x) ** 2).mean(), model, (x,), f"blocks/{layer}/up"


@contextlib.contextmanager
def compilations() -> Iterator[list[float]]:
    """Collects the seconds of every compilation that JAX reports, however small."""
    seconds: list[float] = []

    def listen(event: str, duration: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            seconds.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def cross_entropy(model: Any, variables: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
    logits = model.apply(variables, inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def statistics_bytes(loss_fn: Callable, model: Any, *args: Any) -> tuple[int, int]:
    """The scratch memory of the f32 run, by its compiler, without the statistics and with them."""
    subject = Subject(loss_fn, model, args)
    index = subject.index(subject.trace(mpjax.get_policy("f32")))
    counting, _ = probed(index)
    plain = jax.jit(lambda *args: unrounded.run(index.graph, args, unrounded.exact, index.probes))
    arrays = (*subject.parameters, *subject.inputs, np.float32(1))
    without, including = (
        program.lower(*arrays).compile().memory_analysis().temp_size_in_bytes
        for program in (plain, counting)
    )
    return without, including


def time_inspect(workload: Workload, policy: Any) -> int:
    model, batch = mpjax.wrap(workload.model, policy), workload.batch(jax.random.key(1))
    variables = jax.block_until_ready(jax.jit(model.init)(jax.random.key(0), batch[0]))
    start = time.perf_counter()
    found = mpjax.inspect(cross_entropy, model, variables, *batch)
    seconds = time.perf_counter() - start
    print(found, f"\ninspect took {seconds:.1f} s, with tracing and compiling", sep="\n")
    return report.show(report.at_most("time over 60 s", seconds / 60, 1))


def weigh_statistics(workload: Workload, policy: Any) -> None:
    model, rows = mpjax.wrap(workload.model, policy), []
    for factor in (1, 4, 16):
        larger = dataclasses.replace(
            workload, shape=(workload.shape[0] * factor, *workload.shape[1:])
        )
        batch = jax.eval_shape(larger.batch, jax.random.key(1))
        variables = jax.eval_shape(model.init, jax.random.key(0), batch[0])
        without, including = statistics_bytes(cross_entropy, model, variables, *batch)
        sizes = [f"{n / 2**20:.1f}" for n in (without, including, including - without)]
        rows.append([str(larger.shape[0]), *sizes])
    print(report.table(["batch", "f32 run, MiB", "with statistics", "difference"], rows))


def cure(depth: int) -> None:
    rows = []
    for family in ("linen", "nnx"):
        loss_fn, model, args, path = planted(family, depth, layer=depth * 2 // 3)
        jax.clear_caches()
        with compilations() as compiled:
            tuned = mpjax.tune(loss_fn, model, *args, policy="f16/f16", tolerance=0.01)
        figures = [f"{tuned.error:.2g}", f"{tuned.narrow_share:.1%}", str(len(compiled))]
        rows.append([family, path, ", ".join(tuned.rules), *figures])
    header = ["family", "planted", "rules", "error", "narrow", "compilations"]
    print(report.table(header, rows))


def draw_pictures() -> None:
    """Runs the first example of the manual's page, and draws its report for that page."""
    from matplotlib import font_manager
    from PIL import Image, ImageDraw, ImageFont

    docs, names = Path(__file__).parents[1] / "docs", {"__name__": __name__}
    (docs / "images").mkdir(exist_ok=True)
    example = (docs / "troubleshooting.md").read_text().split("```python")[1].split("```")[0]
    exec(compile(example, "troubleshooting.md", "exec", dont_inherit=True), names)
    found: Any = names["report"]
    found.plot().savefig(docs / "images/inspect-plot.png", dpi=110)

    regular, bold = (
        ImageFont.truetype(font_manager.findfont(f"DejaVu Sans Mono:weight={weight}"), 20)
        for weight in ("normal", "bold")
    )
    inks = {"red": "#d1242f", "yellow": "#b36b00", "cyan": "#0b6f8a"}
    lines = Console(width=80).render_lines(found)
    picture = Image.new("RGB", (82 * 12 + 8, 26 * len(lines) + 24), "#f6f8fa")
    pen = ImageDraw.Draw(picture)
    for row, line in enumerate(lines):
        letters = ((letter, part.style or Style()) for part in line for letter in part.text)
        for column, (letter, style) in enumerate(letters):
            ink = inks[style.color.name] if style.color else "#6e7781" if style.dim else "#1f2328"
            pen.text(
                (16 + 12 * column, 12 + 26 * row), letter, ink, bold if style.bold else regular
            )
    picture.save(docs / "images/inspect-table.png")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["time", "memory", "tune"]
    parser.add_argument(
        "--parts", type=flags.some_of([*parts, "pictures"]), default=",".join(parts)
    )
    parser.add_argument("--size", choices=WORKLOADS, default="cpu")
    parser.add_argument("--precision", type=config.parse_policy, default="f16/f32")
    parser.add_argument("--depth", type=flags.positive, default=24, help="of the planted models")
    args = parser.parse_args(argv)

    print(report.machine())
    workload = WORKLOADS[args.size]["transformer"]
    runs = {
        "time": functools.partial(time_inspect, workload, args.precision),
        "memory": functools.partial(weigh_statistics, workload, args.precision),
        "tune": functools.partial(cure, args.depth),
        "pictures": draw_pictures,
    }
    status = 0
    for part in args.parts:
        print()
        status |= runs[part]() or 0  # Only the time has a target.
    return status


if __name__ == "__main__":
    sys.exit(main())
