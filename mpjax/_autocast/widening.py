"""Tracing a function with as many of its arrays wide as the dtypes written into it allow."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._autocast.buffers import find_buffers
from mpjax._autocast.requests import Edge
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, dtype_of
from mpjax._jaxpr.tracing import NEEDS_A_VALUE, trace
from mpjax._policy import PrecisionPolicy
from mpjax._policy.leaves import is_float_array

Positions = frozenset[int]


@contextlib.contextmanager
def allowing_a_clash() -> Iterator[None]:
    """Ends an attempt that fails, in whatever way, for the caller to try other dtypes."""
    try:
        with warnings.catch_warnings():
            # For a clash in a scatter, JAX only warns as yet.
            warnings.filterwarnings("error", category=FutureWarning, module=r"jax\.")
            yield
    except NEEDS_A_VALUE:
        raise
    except Exception:
        return


class Traced(NamedTuple):
    """A wide trace.

    Attributes:
        rebuild: Builds the function's result from the graph's outputs.
        buffers: The dtype of each output that only writes into a 16-bit argument.
    """

    graph: Graph
    rebuild: Callable[[list[Any]], Any]
    buffers: dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Call:
    """A function and its arrays.

    Attributes:
        fn: Takes the arrays, and the edge to put around each module, if any.
        parameters: The positions of a model's parameters.
        state: Those of its other variables.
        fields: Those of the fields with a role.
    """

    fn: Callable[[Sequence[Any], Edge | None], Any]
    arrays: Sequence[jax.Array]
    policy: PrecisionPolicy
    parameters: Positions
    state: Positions
    fields: Positions

    def fitted(self) -> tuple["Call", Traced]:
        """This call and its trace, or else the call on 16-bit arrays if a kernel takes no others.

        A model that hands its layers' results to cuDNN is written for 16-bit parameters.
        """
        try:
            return self, self._trace_wide()
        except NEEDS_A_VALUE:
            raise
        except Exception:
            if self.policy.compute_dtype.itemsize == 2:
                narrowed = dataclasses.replace(self, arrays=self._in_compute_dtype())
                with allowing_a_clash():
                    traced = narrowed._trace_wide()
                    if any(kinds.is_kernel(node) for node, _ in traced.graph.walk()):
                        return narrowed, traced
            raise

    def _in_compute_dtype(self) -> list[jax.Array]:
        kept = self.state | self.fields
        return [
            x.astype(self.policy.compute_dtype) if is_float_array(x) and i not in kept else x
            for i, x in enumerate(self.arrays)
        ]

    def _trace_wide(self) -> Traced:
        """Code may fix a dtype that clashes with a wide array, as a bf16 cache does.

        It ran unwrapped, so it runs with fewer arrays widened. If it fails with none, the fault
        is its own.
        """
        floats = {i: x.dtype for i, x in enumerate(self.arrays) if is_float_array(x)}
        narrow = frozenset(i for i, t in floats.items() if t != self.policy.wide_dtype(t))
        if self.policy.is_off:
            narrow &= self.parameters
        short = frozenset(i for i in narrow if floats[i].itemsize < 4)
        most = narrow - (short & self.state)
        *attempts, last = dict.fromkeys([most, narrow, narrow & self.parameters, frozenset()])
        widened, traced = self._first_of(attempts) or (last, self._trace(last))

        buffers = find_buffers(traced.graph, short - self.parameters - self.state)
        buffers = self._confirmed(buffers, traced.graph, narrow & self.parameters)
        # A buffer that stays narrow is written in place, and may have been the only clash.
        best = most - frozenset().union(*buffers.values())
        if any(buffers.values()) and best != widened:
            _, traced = self._first_of([best]) or (widened, traced)
        outputs = traced.graph.outputs
        dtypes = {
            p: floats[min(own)] if own else dtype_of(outputs[p]) for p, own in buffers.items()
        }
        return traced._replace(buffers=dtypes)

    def trace_narrow(self, has_modules: bool) -> Graph | None:
        """The graph of the function on 16-bit arrays, if it takes them."""
        is_f16 = self.policy.compute_dtype == np.float16
        dtype = np.dtype(np.float16 if is_f16 else jnp.bfloat16)
        avals = [
            jax.typeof(x).update(dtype=dtype, weak_type=False)
            if is_float_array(x) and x.dtype.itemsize >= 2 and i not in self.fields
            else jax.typeof(x)
            for i, x in enumerate(self.arrays)
        ]
        edges = [Edge(dtype, False), Edge(dtype, True)] if has_modules else []
        for edge in (*edges, None):
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                return trace(lambda *arrays, edge=edge: self.fn(arrays, edge), avals)[0]
        return None

    def _trace(self, widened: Positions) -> Traced:
        def widen(i: int, x: Any) -> Any:
            return x.astype(self.policy.wide_dtype(x.dtype)) if i in widened else x

        def on_wide_arrays(*arrays: Any) -> Any:
            return self.fn([widen(i, x) for i, x in enumerate(arrays)], None)

        return Traced(*trace(on_wide_arrays, self.arrays), {})

    def _first_of(self, attempts: Sequence[Positions]) -> tuple[Positions, Traced] | None:
        for widened in attempts:
            with allowing_a_clash():
                return widened, self._trace(widened)
        return None

    def _confirmed(
        self, buffers: dict[int, Positions], graph: Graph, parameters: Positions
    ) -> dict[int, Positions]:
        """Those `buffers` that come back in their arguments' dtype when nothing widens them."""

        def keeping_dtype(graph: Graph) -> dict[int, Positions]:
            dtypes = dict(enumerate(map(dtype_of, graph.outputs)))
            return {
                position: own
                for position, own in buffers.items()
                if all(self.arrays[i].dtype == dtypes.get(position) for i in own)
            }

        if keeping_dtype(graph) == buffers:
            return buffers
        as_given = self._first_of(list(dict.fromkeys([frozenset(), parameters])))
        return keeping_dtype(as_given[1].graph) if as_given else buffers
