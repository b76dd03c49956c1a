"""The f32 run, and the measurement of other runs against it."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._formats import Format
from mpjax._jaxpr.graph import Node
from mpjax._optimizer.scale import LossScale, Scaling, first_scale
from mpjax._tools.inspection import unrounded
from mpjax._tools.inspection.matmul_index import STORED, MatmulIndex, Probe
from mpjax._tools.inspection.ranges import Histogram, count_exponents, count_probe
from mpjax._tools.inspection.subject import Subject


class Outcome(NamedTuple):
    """One run against the reference.

    Attributes:
        loss: Its loss.
        shift: Its loss scale was the first one times 2**shift.
        squares: For each parameter, the squared norms of the gradient's error and of f32's.
    """

    loss: float
    shift: int
    squares: np.ndarray

    def error(self, parameters: Any = slice(None)) -> float:
        """The relative error in the L2 norm over some parameters: infinite if not finite."""
        difference, size = map(float, self.squares[parameters].sum(axis=0))
        if difference == 0:
            return 0.0
        return math.sqrt(difference / size) if size and math.isfinite(difference) else math.inf


@dataclasses.dataclass(frozen=True)
class Reference:
    """The loss, the gradients and the rounded values in f32, under the first loss scale."""

    loss: float
    gradients: list[jax.Array]
    histograms: list[Histogram]
    scaling: Scaling

    @classmethod
    def run(
        cls, subject: Subject, index: MatmulIndex, scaling: Scaling, *, counts: bool = True
    ) -> "Reference":
        """Without `counts` it has no ranges, and `measure` finds a scale by trial alone."""
        program, histograms = probed(index) if counts else (_unprobed(index), [])
        scale = np.float32(first_scale(scaling))
        results = program(*subject.parameters, *subject.inputs, scale)
        loss, *gradients = jax.block_until_ready(results)
        jax.effects_barrier()
        if histograms and not loss.is_fully_addressable:
            # Callbacks run in only some processes, and all must go on to choose the same scale.
            own = np.stack([each.as_array() for each in histograms])
            gathered = _of_each_process(own, loss.sharding.device_set)
            for histogram, arrays in zip(histograms, gathered.swapaxes(0, 1), strict=True):
                histogram.pool(arrays)
        return cls(float(loss), gradients, [*_of_storage(subject), *histograms], scaling)

    def scale(self, shift: int) -> float:
        return math.ldexp(first_scale(self.scaling), shift)

    def measure(self, program: Callable[[np.float32], Sequence[Any]]) -> Outcome:
        """Runs `program(scale)`, and backs off as training would if only its gradient overflows."""
        lowest = 0  # A static scale stays.
        if isinstance(self.scaling, LossScale):
            lowest = math.ceil(math.log2(self.scaling.minimum / self.scaling.initial))
        room = (each.headroom() for each in self.histograms if each.probe.kind == "gradients")
        shift, outcomes = int(max(lowest, min([0, *room]))), []
        for lower in range(shift, lowest - 1, -1):
            loss, *gradients = program(np.float32(self.scale(lower)))
            unit, *norms = np.asarray(_compare(gradients, self.gradients), np.float64).T
            squares = (np.stack(norms, axis=1) * unit[:, None]) ** 2
            outcomes.append(Outcome(float(loss), lower, squares))
            if np.isfinite(squares).all():
                return outcomes[-1]
            if not (math.isfinite(outcomes[-1].loss) and np.isfinite(squares[:, 1]).all()):
                break
        return outcomes[0]


def probed(index: MatmulIndex) -> tuple[Any, list[Histogram]]:
    """The f32 form of the indexed step, jitted, and the histograms that a run of it adds to."""
    histograms = {node: list(map(Histogram, probes)) for node, probes in index.probes.items()}
    lock = threading.Lock()

    def record(node: Node, counts: Any) -> None:
        with lock:
            for histogram, row in zip(histograms[node], np.asarray(counts), strict=True):
                histogram.add(row[:-1], int(row[-1]))

    def evaluate(node: Node, operands: list[Any]) -> jax.Array:
        result = unrounded.exact(node, operands)
        values = [*operands[:2], result]
        rows = [count_probe(node, probe, values) for probe in index.probes[node]]
        if rows:
            # Left free, the compiler may count last, and keep every tensor until then. So
            # the result waits for the counts. A barrier does not bind every release's scheduler.
            counts = jnp.stack(rows)
            result = jnp.where(counts.min() == np.uint32(2**32 - 1), 0, result)  # Never true.
            # A callback gets the counts out of any loop or branch.
            jax.debug.callback(functools.partial(record, node), counts)
        return result

    program = jax.jit(lambda *args: unrounded.run(index.graph, args, evaluate, index.probes))
    return program, [histogram for group in histograms.values() for histogram in group]


def _unprobed(index: MatmulIndex) -> Any:
    return jax.jit(lambda *args: unrounded.run(index.graph, args, unrounded.exact, index.probes))


def _of_each_process(own: np.ndarray, devices: Collection[Any]) -> np.ndarray:
    """Stacks the int64 array `own` of each process that holds one of `devices`."""
    firsts = {each.process_index: each for each in sorted(devices, key=lambda each: each.id)}
    mesh = jax.sharding.Mesh(np.array(list(firsts.values())), "processes")
    with jax.set_mesh(mesh):
        cut = jax.NamedSharding(mesh, jax.P("processes"))
        stack = jax.make_array_from_process_local_data(cut, own.view(np.uint32)[None])
        return np.asarray(jax.jit(lambda x: x, out_shardings=jax.P())(stack)).view(np.int64)


def _of_storage(subject: Subject) -> Iterator[Histogram]:
    """Those of the parameters in f16, in which an infinity is one that has overflowed."""
    for position, (path, x) in enumerate(zip(subject.owners, subject.parameters, strict=False)):
        if x.dtype == np.float16:
            histogram = Histogram(Probe(STORED, "weights", Format.FP16, path, position))
            histogram.add(np.asarray(_count_stored(x)), 0)
            yield histogram


@jax.jit
def _count_stored(x: jax.Array) -> jax.Array:
    return count_exponents(x.astype(np.float32).clip(-(2.0**16), 2.0**16))


@jax.jit
def _compare(gradients: list[jax.Array], references: list[jax.Array]) -> jax.Array:
    return jnp.stack(list(map(_norms, gradients, references)))


@jax.jit
def _norms(gradient: jax.Array, reference: jax.Array) -> jax.Array:
    """A unit, and in it the norms of the error and the reference. f32 may not hold squares."""
    # Masked first, since the CPU's maximum drops NaN in some releases and keeps it in others.
    found, exact = (jnp.where(jnp.isfinite(x), jnp.abs(x), 0) for x in (gradient, reference))
    unit = jnp.maximum(found, exact).max(initial=1e-30)
    norms = [jnp.sqrt((jnp.abs(x / unit) ** 2).sum()) for x in (gradient - reference, reference)]
    return jnp.stack([unit, *norms]).astype(np.float32)
