"""The values of one jaxpr while it is evaluated, each in its traced dtype, narrow, or both."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from mpjax._autocast.jaxprs import Atom, dtype_of, variables
from mpjax._autocast.residuals import share


class Frame:
    def __init__(self, uses: collections.Counter[core.Var]) -> None:
        self.uses = uses
        self._uses_left = self.uses.copy()
        self._held: dict[core.Var, Any] = {}
        self._casts: dict[core.Var, dict[Any, Any]] = collections.defaultdict(dict)

    def write(self, outputs: Sequence[core.Var], values: Sequence[Any]) -> None:
        self._held.update(zip(outputs, values, strict=True))

    def is_narrow(self, atom: Atom) -> bool:
        """Whether the value is held narrow, as a product's result is."""
        if isinstance(atom, core.Literal) or dtype_of(atom) is None:
            return False
        dtype = getattr(self._held.get(atom), "dtype", dtype_of(atom))
        return dtype != dtype_of(atom) and dtype.itemsize < dtype_of(atom).itemsize

    def is_traced(self, variables: Sequence[core.Var]) -> bool:
        """Whether a transformation may yet differentiate through any of these."""
        return any(isinstance(self._held[var], jax.core.Tracer) for var in variables)

    def read(self, atom: Atom) -> Any:
        """The value in the dtype that it was traced with."""
        if isinstance(atom, core.Literal):
            return atom.val
        return self._cast(atom, dtype_of(atom)) if self.is_narrow(atom) else self._held[atom]

    def read_held(self, atom: Atom) -> Any:
        """The value as it is held, narrow or not."""
        if isinstance(atom, core.Var) and self.is_narrow(atom):
            return self.read_as(atom, self._held[atom].dtype)
        return self.read(atom)

    def read_as(self, atom: Atom, dtype: Any) -> Any:
        if isinstance(atom, core.Literal):
            return jnp.asarray(atom.val).astype(dtype)
        if dtype == dtype_of(atom):
            return self.read(atom)
        value = self._cast(atom, dtype)
        if self.uses[atom] > 1 and jnp.issubdtype(dtype_of(atom), jnp.floating):
            return share(value, self.read(atom))
        return value

    def release(self, eqns: Sequence[core.JaxprEqn]) -> None:
        """Drops what `eqns` were the last to read, so that an eager call frees it."""
        for eqn in eqns:
            for var in variables(eqn.invars):
                self._uses_left[var] -= 1
                if not self._uses_left[var]:
                    self._held.pop(var, None)
                    self._casts.pop(var, None)

    def _cast(self, var: core.Var, dtype: Any) -> Any:
        casts = self._casts[var]
        if dtype not in casts:
            casts[dtype] = jnp.asarray(self._held[var]).astype(dtype)
        return casts[dtype]
