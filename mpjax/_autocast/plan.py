"""What is rounded in a jaxpr, decided before any of it runs."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from mpjax._autocast import products
from mpjax._autocast.activations import Activation, Relu, find_activations
from mpjax._autocast.context import Context
from mpjax._autocast.inlining import inline_calls
from mpjax._autocast.jaxprs import dtype_of, size, variables
from mpjax._autocast.matmul import Product
from mpjax._autocast.operations import (
    LINEAR,
    PRODUCTS,
    commutes_with_rounding,
    holds_product,
    takes_extremum,
)
from mpjax._autocast.origins import Origins, follow
from mpjax._autocast.scopes import is_finished


class Plan:
    def __init__(
        self, jaxpr: core.Jaxpr, origins: Origins, context: Context, is_outermost: bool
    ) -> None:
        self.eqns, self.outputs = inline_calls(jaxpr)
        self.origins = follow(self.eqns, zip(jaxpr.invars, origins, strict=True))
        self._choices = {
            id(eqn): products.choose(eqn, self.origins.of(eqn.invars), context.at(eqn))
            for eqn in self.eqns
            if eqn.primitive.name in PRODUCTS and not is_finished(eqn)
        }
        self._readers: dict[core.Var, list[core.JaxprEqn | None]] = collections.defaultdict(list)
        for eqn in self.eqns:
            for var in variables(eqn.invars):
                self._readers[var].append(eqn)
        for var in variables(self.outputs):
            self._readers[var].append(None)
        self.uses = collections.Counter({var: len(eqns) for var, eqns in self._readers.items()})
        if is_outermost:
            self._widen_last_products()
        self.activations = [
            (activation, dtype)
            for activation in find_activations(self.eqns, self.uses)
            if context.at(activation.eqns[-1]).is_narrow and not is_finished(activation.eqns[-1])
            if (dtype := self._rounding_of(activation)) is not None
        ]

    def choice(self, eqn: core.JaxprEqn | None) -> Product | products.Stock | None:
        """How `eqn` runs, if it is a product."""
        return self._choices.get(id(eqn))

    def dtype_multiplied(self, var: core.Var) -> Any:
        """The 16-bit dtype in which products read `var`, if nothing else reads it, or None."""
        return self._operand_dtype(list(self._final_readers(var)))

    def _operand_dtype(self, readers: list[core.JaxprEqn | None]) -> Any:
        dtypes = {
            choice.operand_dtype if isinstance(choice, Product) else np.dtype(np.float32)
            for choice in map(self.choice, readers)
        }
        return next((dtype for dtype in dtypes if dtype.itemsize < 4 and len(dtypes) == 1), None)

    def _rounding_of(self, activation: Activation) -> Any:
        """The 16-bit dtype that the activation's result can be held in, if any."""
        readers = list(self._final_readers(activation.result))
        if not isinstance(activation, Relu):
            return self._operand_dtype(readers)
        if activation.follows_norm and all(map(self.choice, self._readers[activation.result])):
            return None  # The norm keeps its input anyway, and the sign follows from that.
        # A skip connection reads the rounded feature map that a convolution takes. A second,
        # wide copy of each would cost a ResNet a tenth of its memory and speed.
        if any(eqn and eqn.primitive is lax.conv_general_dilated_p for eqn in readers):
            readers = [eqn for eqn in readers if not _is_sum(eqn)]
        return self._operand_dtype(readers)

    def _widen_last_products(self) -> None:
        """Leaves unrounded the products that only results or a softmax come from.

        Those are logits and predictions, for which a loss needs absolute precision: bf16 would
        put a language model's logits near -70 on a grid of 0.5.
        """
        is_last: dict[core.Var, bool] = {}  # No product comes after it.
        is_read_wide: dict[core.Var, bool] = {}  # Past linear steps lies a result or a maximum.
        for eqn in reversed(self.eqns):
            for var in eqn.outvars:
                readers = self._readers[var]
                inner = [reader for reader in readers if reader is not None]
                is_last[var] = not any(map(holds_product, inner)) and all(
                    is_last[result] for reader in inner for result in reader.outvars
                )
                is_read_wide[var] = len(inner) < len(readers) or any(
                    takes_extremum(reader)
                    or (_is_affine(reader) and is_read_wide[reader.outvars[0]])
                    for reader in inner
                )
            choice = self.choice(eqn)
            if isinstance(choice, Product) and choice.stock is lax.dot_general_p:
                (var,) = eqn.outvars
                if is_last[var] and is_read_wide[var]:
                    self._choices[id(eqn)] = dataclasses.replace(choice, out_dtype=dtype_of(var))

    def _final_readers(self, var: core.Var) -> Iterator[core.JaxprEqn | None]:
        """The equations that compute with `var`, wherever it has moved. None is an output."""
        for eqn in self._readers[var]:
            if eqn is not None and commutes_with_rounding(eqn):
                for result in eqn.outvars:
                    yield from self._final_readers(result)
            else:
                yield eqn


def _is_sum(eqn: core.JaxprEqn | None) -> bool:
    return eqn is not None and eqn.primitive.name == "add" and not is_finished(eqn)


def _is_affine(eqn: core.JaxprEqn) -> bool:
    is_scaling = eqn.primitive.name in ("mul", "div") and min(map(size, eqn.invars)) == 1
    return is_scaling or eqn.primitive.name in LINEAR
