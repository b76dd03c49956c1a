"""Tracing a function with as many of its arrays wide as the dtypes written into it allow."""

import contextlib
import dataclasses
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpjax._autocast.precision.requests import BoundaryCast
from mpjax._jaxpr import kinds
from mpjax._jaxpr.graph import Graph, dtype_of
from mpjax._jaxpr.tracing import NEEDS_A_VALUE, trace
from mpjax._jaxpr.warning_filters import filter_warnings
from mpjax._policy import PrecisionPolicy
from mpjax._policy.leaves import is_float_array

Positions = frozenset[int]
Variant = Callable[[Sequence[Any], BoundaryCast | None], Any]

_DTYPE = re.compile(r"(dtype=)?\b(b?float\d+|b?fp?(?:16|32|64))\b(\[)?")


def _strict_scatters() -> contextlib.AbstractContextManager:
    """Raises where a scatter's dtypes clash, of which JAX only warns as yet."""
    return filter_warnings("error", FutureWarning, module=r"jax\.")


@contextlib.contextmanager
def suppress_trace_errors() -> Iterator[None]:
    """Lets the caller retry with other dtypes."""
    try:
        with _strict_scatters():
            yield
    except Exception as error:
        if isinstance(error, NEEDS_A_VALUE):
            raise


def _is_about_dtypes(error: Exception) -> bool:
    """Whether it names two dtypes, or one that is not just part of an array's description."""
    text = str(error)
    if isinstance(error, AssertionError):
        text += f" {traceback.extract_tb(error.__traceback__)[-1].line}"
    found = _DTYPE.findall(text)
    return len({name for _, name, _ in found}) > 1 or any(not (a or b) for a, _, b in found)


class Attempt(NamedTuple):
    """One way to trace: the arrays to widen, and those to cast to the compute dtype."""

    variant: Variant
    widened: Positions
    narrowed: Positions = frozenset()


class Traced(NamedTuple):
    """A wide trace.

    Attributes:
        rebuild: Builds the function's result from the graph's outputs.
        buffers: The dtype of each output that only writes into a 16-bit argument.
    """

    graph: Graph
    rebuild: Callable[[list[Any]], Any]
    attempt: Attempt
    buffers: dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Traceable:
    """A function and its arrays.

    Attributes:
        variants: Its forms, from the preferred one to the one that is closest to the original.
            Each takes the arrays, and the boundary to put around each module, if any.
        parameters: The positions of a model's parameters.
        state: Those of its other variables.
        fields: Those of the fields with a role.
    """

    variants: Sequence[Variant]
    arrays: Sequence[jax.Array]
    policy: PrecisionPolicy
    parameters: Positions
    state: Positions
    fields: Positions
    _tried: dict[Attempt, Traced | Exception] = dataclasses.field(default_factory=dict, init=False)

    @property
    def widenings(self) -> tuple[Positions, ...]:
        """The arrays to widen: all but 16-bit state, all, only the parameters, and none."""
        floats = {i: x.dtype for i, x in enumerate(self.arrays) if is_float_array(x)}
        narrow = frozenset(i for i, t in floats.items() if t != self.policy.wide_dtype(t))
        if self.policy.is_off:
            narrow &= self.parameters
        most = narrow - {i for i in narrow & self.state if floats[i].itemsize < 4}
        return most, narrow, narrow & self.parameters, frozenset()

    def trace_wide(self) -> Traced:
        """Code may fix a dtype that clashes with a wide array, as a bf16 cache does.

        It ran unwrapped, so it runs with fewer arrays widened. A model that hands its layers'
        results to a 16-bit kernel, such as cuDNN's, runs only on 16-bit parameters.
        """
        floats = (i for i, x in enumerate(self.arrays) if is_float_array(x))
        widenings = dict.fromkeys(self.widenings)
        attempts = [Attempt(variant, each) for variant in self.variants for each in widenings]
        plainest, cast = attempts[-1], frozenset(floats) - self.state - self.fields
        if self.policy.compute_dtype.itemsize == 2 and cast:
            attempts += [Attempt(variant, frozenset(), cast) for variant in self.variants]
        return self._first_fit(attempts, plainest)

    def dtypes_as_given(self, traced: Traced) -> dict[int, Any]:
        """The dtype of each output when only the parameters that a policy narrowed are widened."""
        widened = traced.attempt.widened
        kept = self.state | self.parameters if self.policy.param_dtype.itemsize < 4 else self.state
        as_given = self.retraced(traced, widened & kept) or traced
        return dict(enumerate(map(dtype_of, as_given.graph.outputs)))

    def forget_traces(self) -> None:
        """A failed attempt's traceback would keep the arrays alive."""
        self._tried.clear()

    def trace_narrow(self, variant: Variant, has_modules: bool) -> Graph | None:
        """The graph of the function on 16-bit arrays, if it takes them."""
        is_f16 = self.policy.compute_dtype == np.float16
        dtype = np.dtype(np.float16 if is_f16 else jnp.bfloat16)
        avals = [
            jax.typeof(x).update(dtype=dtype, weak_type=False)
            if is_float_array(x) and x.dtype.itemsize >= 2 and i not in self.fields
            else jax.typeof(x)
            for i, x in enumerate(self.arrays)
        ]
        boundaries = [BoundaryCast(dtype, False), BoundaryCast(dtype, True)] if has_modules else []
        for boundary in (*boundaries, None):
            with contextlib.suppress(Exception), filter_warnings("ignore"):
                return trace(lambda *arrays, boundary=boundary: variant(arrays, boundary), avals)[0]
        return None

    def _first_fit(self, attempts: Sequence[Attempt], plainest: Attempt) -> Traced:
        """An error that is not about dtypes, and that `plainest` meets too, is the user's own."""
        for attempt in attempts:
            found = self._try(attempt, is_strict=attempt.widened != plainest.widened)
            if isinstance(found, Traced):
                nodes = (node for node, _ in found.graph.walk())
                if not attempt.narrowed or any(map(kinds.is_kernel, nodes)):
                    return found
            elif not _is_about_dtypes(found):
                if hasattr(found, "mpjax_is_users"):  # A wrapped model inside has tried already.
                    raise found
                plain = self._try(plainest, is_strict=False)
                is_same = _DTYPE.sub("", str(plain)) == _DTYPE.sub("", str(found))
                if isinstance(plain, Exception) and (is_same or not _is_about_dtypes(plain)):
                    vars(plain)["mpjax_is_users"] = True
                    raise plain
        raise self._tried[plainest]  # type: ignore[misc]

    def _try(self, attempt: Attempt, *, is_strict: bool) -> Traced | Exception:
        def cast(i: int, x: Any) -> Any:
            if i in attempt.narrowed:
                return x.astype(self.policy.compute_dtype)
            return x.astype(self.policy.wide_dtype(x.dtype)) if i in attempt.widened else x

        def on_cast_arrays(*arrays: Any) -> Any:
            return attempt.variant([cast(i, x) for i, x in enumerate(arrays)], None)

        if attempt not in self._tried:
            try:
                with _strict_scatters() if is_strict else contextlib.nullcontext():
                    self._tried[attempt] = Traced(*trace(on_cast_arrays, self.arrays), attempt, {})
            except Exception as error:
                if isinstance(error, NEEDS_A_VALUE):
                    raise
                self._tried[attempt] = error
        return self._tried[attempt]

    def retraced(self, traced: Traced, widened: Positions) -> Traced | None:
        """Traces the same variant with other arrays widened, or gives None if that fails."""
        found = self._try(traced.attempt._replace(widened=widened), is_strict=True)
        return found if isinstance(found, Traced) else None
