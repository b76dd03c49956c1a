"""What is rounded in a jaxpr, decided before any of it runs."""

import collections
from collections.abc import Iterator
from typing import Any

from jax import lax
from jax.extend import core

from mpjax._autocast import products
from mpjax._autocast.activations import Activation, Relu, find_activations
from mpjax._autocast.context import Context
from mpjax._autocast.inlining import inline_calls
from mpjax._autocast.jaxprs import variables
from mpjax._autocast.matmul import Product
from mpjax._autocast.operations import PRODUCTS, commutes_with_rounding
from mpjax._autocast.origins import Origins, follow
from mpjax._autocast.scopes import is_finished


class Plan:
    def __init__(self, jaxpr: core.Jaxpr, origins: Origins, context: Context) -> None:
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
        self.activations = [
            (activation, dtype)
            for activation in find_activations(self.eqns, self.uses)
            if context.at(activation.eqns[-1]).is_narrow and not is_finished(activation.eqns[-1])
            if (dtype := self._rounding_of(activation)) is not None
        ]

    def choice(self, eqn: core.JaxprEqn | None) -> Product | products.Stock | None:
        """How `eqn` runs, if it is a product."""
        return self._choices.get(id(eqn))

    def _rounding_of(self, activation: Activation) -> Any:
        """The 16-bit dtype that the activation's result can be held in, if any."""
        follows_norm = isinstance(activation, Relu) and activation.follows_norm
        if follows_norm and all(map(self.choice, self._readers[activation.result])):
            return None  # The norm keeps its input anyway, and the sign follows from that.
        readers = list(self._final_readers(activation.result))
        narrow = [c for c in map(self.choice, readers) if isinstance(c, Product)]
        dtypes = {product.operand_dtype for product in narrow}
        # A skip connection reads the rounded feature map that a convolution takes. A second,
        # wide copy of each would cost a ResNet a tenth of its memory and speed.
        is_feature_map = (
            isinstance(activation, Relu)
            and any(product.stock is lax.conv_general_dilated_p for product in narrow)
            and len(narrow) + sum(map(_is_sum, readers)) == len(readers)
        )
        if len(dtypes) == 1 and (len(narrow) == len(readers) or is_feature_map):
            (dtype,) = dtypes
            return dtype if dtype.itemsize < 4 else None
        return None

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
