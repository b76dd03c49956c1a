"""Which tensors of a file change, how, and the account of what it cost."""

import collections
import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np

from mpjax._formats import tiles
from mpjax._formats.matrix_codes import FROZEN
from mpjax._formats.precision import Precision
from mpjax._optimizer.weights import exact_weight
from mpjax._policy import frozen_trees
from mpjax._policy.leaves import narrows
from mpjax._policy.non_weights import check_names, find_non_weights, find_quantized, path_of
from mpjax._policy.parts import STORABLE, Parts
from mpjax._policy.spared import find_spared
from mpjax._tools.master import find_compensation, stored_anew
from mpjax._tools.weights.tensors import Change, Name, Read, Spec, WeightFileError

_STORAGE_DTYPES = tuple(precision.jax_dtype for precision in STORABLE)
_STATE = "Left alone, being state, tables, scales or scalars and not weights (--all converts them)"
_QUANTIZED = "Left alone, being quantized already ({}; start from the unquantized checkpoint)"


@dataclasses.dataclass(frozen=True)
class _Parameter:
    """One floating tensor, or a frozen matrix's two. `box` is what Flax adds to their names."""

    name: Name
    box: Name
    parts: dict[str, jax.ShapeDtypeStruct]

    @property
    def is_frozen(self) -> bool:
        return frozen_trees.is_frozen(self.parts)

    @property
    def inputs(self) -> list[Name]:
        keys = [(key,) for key in self.parts] if self.is_frozen else [()]
        return [(*self.name, *key, *self.box) for key in keys]

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return frozen_trees.dequantize(self.parts) if self.is_frozen else self.parts[""]

    def load(self, read: Read) -> np.ndarray:
        values = dict(zip(self.parts, map(read, self.inputs), strict=True))
        return np.asarray(frozen_trees.dequantize(values)) if self.is_frozen else values[""]


@dataclasses.dataclass
class Conversion:
    """One checkpoint's conversion.

    Attributes:
        storage: What the weights are to be stored in.
        keep: Globs over tensor names. A tensor that matches one stays as it is.
        convert_all: Whether to convert what is not a weight as well, and to spare no matrix.
        on_progress: Called with the bytes read so far, and the bytes in all.
        specs: The tensors that the checkpoint holds.
        converted: How many of them are stored anew.
        compensated: How many of those had their compensation folded in.
        notes: For each reason to spare a tensor or leave it alone, the names of those tensors.
        flushed: How many values were too small for `dtype`, and became zero.
        non_finite: How many values were infinite or NaN already.
    """

    storage: Precision
    keep: Sequence[str] = ()
    convert_all: bool = False
    on_progress: Callable[[int, int], None] = lambda done, total: None
    specs: Mapping[Name, Spec] = dataclasses.field(default_factory=dict)
    converted: int = 0
    compensated: int = 0
    notes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    flushed: int = 0
    non_finite: int = 0
    _separator: str = "/"
    _bytes_done: int = 0
    _bytes_in_all: int = 0

    @property
    def dtype(self) -> np.dtype:
        """That of the weights that are not frozen."""
        return Parts(Precision.FP32, self.storage).unfrozen.jax_dtype

    def plan(self, specs: Mapping[Name, Spec], separator: str = "/") -> list[Change]:
        """The changes to make. Each tensor is the input of one, which may only copy it."""
        self.specs, self._separator = specs, separator
        self._bytes_in_all = sum(spec.nbytes for spec in specs.values())
        try:
            check_names(specs)
            return list(self._changes(specs))
        except ValueError as error:
            raise WeightFileError(str(error)) from None

    def apply(self, change: Change, read: Read) -> Sequence[np.ndarray]:
        """Computes a change's outputs, and reports the progress."""
        values = change.compute(read)
        self.advance(sum(self.specs[name].nbytes for name in change.inputs))
        return values

    def advance(self, count: int) -> None:
        """Reports that `count` more bytes of the input are dealt with."""
        self._bytes_done += count
        self.on_progress(self._bytes_done, self._bytes_in_all)

    def cast(self, name: Name, values: np.ndarray) -> np.ndarray:
        """Rounds some or all of a tensor to nearest, and refuses to turn a number into infinity."""
        with np.errstate(all="ignore"):
            result = values.astype(self.dtype)
            was_finite = np.isfinite(values)
            overflowed = was_finite & ~np.isfinite(result)
            self.flushed += int(np.count_nonzero((result == 0) & (values != 0)))
        if overflowed.any():
            largest = float(np.abs(values[overflowed].astype(np.float64)).max())
            limit = float(ml_dtypes.finfo(self.dtype).max)
            other = "Store it as bf16, or leave" if largest < 3e38 else "Leave"
            raise WeightFileError(
                f"{self._label(name)!r} holds a value of size {largest:.6g}, beyond {self.dtype}'s "
                f"range (up to {limit:.6g}). {other} that tensor as it is with --keep."
            )
        self.non_finite += values.size - int(np.count_nonzero(was_finite))
        return result

    def _label(self, name: Name) -> str:
        return self._separator.join(name)

    def _kept(self, specs: Mapping[Name, Spec]) -> set[Name]:
        labels = {self._label(name): name for name in specs}
        kept: set[Name] = set()
        for glob in self.keep:
            matches = [text for text in labels if text == glob or fnmatch.fnmatchcase(text, glob)]
            if not matches:
                some = ", ".join(map(repr, list(labels)[:3]))
                raise WeightFileError(f"--keep {glob!r} matches no tensor. Its names begin {some}.")
            kept.update(labels[text] for text in matches)
        return kept

    def _note(self, reason: str, name: Name) -> None:
        self.notes.setdefault(reason, []).append(self._label(name))

    def _changing(self, specs: Mapping[Name, Spec]) -> Iterator[tuple[_Parameter, Any]]:
        """Each parameter to store anew, with the shape of its scales if it is to be frozen."""
        dtypes = {name: spec.dtype for name, spec in specs.items()}
        kept, quantized = self._kept(specs), find_quantized(dtypes)
        for name, kind in quantized.items():
            self._note(_QUANTIZED.format(kind), name)
        others = find_non_weights(dtypes)
        parameters = [each for each in _parameters(specs) if each.inputs[0] not in quantized]
        others.update(each.inputs[0] for each in parameters if self._would_round_a_scalar(each))
        weights = {
            p.name: p.like.shape for p in parameters if p.is_frozen or p.inputs[0] not in others
        }
        spared = {} if self.convert_all else find_spared(weights)
        for parameter in parameters:
            name, is_weight = parameter.name, parameter.name in weights
            if not kept.isdisjoint(parameter.inputs):
                self._note("Left alone by --keep", name)
                continue
            grid = self._grid(parameter, spared.get(name)) if is_weight else None
            if self._is_stored(parameter, grid):
                continue
            if is_weight or self.convert_all:
                yield parameter, grid
            else:
                self._note(_STATE, name)

    def _would_round_a_scalar(self, parameter: _Parameter) -> bool:
        """A lone number outside `params` may be a setting, and rounding it saves nothing."""
        is_lone = parameter.like.shape == () and "params" not in path_of(parameter.name)
        return is_lone and narrows(parameter.like.dtype, self.dtype)

    def _grid(self, parameter: _Parameter, spared: str | None) -> Any:
        if self.storage not in FROZEN:
            return None
        name, shape = parameter.name, parameter.like.shape
        read_as = list(filter(None, [tiles.torch_convolution(name, shape)]))
        grid = tiles.scale_grid(name, shape, self.storage, read_as)
        if grid and spared and not parameter.is_frozen:
            self._note(f"Not frozen, being {spared} (--all freezes it)", name)
            return None
        if not grid and tiles.scale_grid(name, shape, Precision.INT8, read_as):
            self._note(
                "Not frozen, since nf4 cannot pack a thin kernel, or one of width 1 (int8 can)",
                name,
            )
        elif not grid:
            self._note("Not frozen, being a vector, a small matrix or an adapter", name)
        return grid

    def _changes(self, specs: Mapping[Name, Spec]) -> Iterator[Change]:
        changing = {each.inputs[0]: (each, grid) for each, grid in self._changing(specs)}
        compensations = find_compensation(specs, changing)
        self.converted = sum(len(parameter.inputs) for parameter, _ in changing.values())
        self.compensated = len(compensations)
        for first, (parameter, grid) in changing.items():
            if first not in compensations:
                yield self._change(parameter, grid)
            else:
                yield from self._with_compensation(parameter, grid, compensations[first])
        taken = set(compensations.values()).union(*(each.inputs for each, _ in changing.values()))
        for name in specs.keys() - taken:
            yield Change(name, [name], {name: specs[name]}, functools.partial(_copy, name), True)

    def _is_stored(self, parameter: _Parameter, grid: Any) -> bool:
        if parameter.is_frozen:
            return frozen_trees.precision_of(parameter.parts) is self.storage
        return not grid and parameter.like.dtype == self.dtype

    def _change(self, parameter: _Parameter, grid: Any, load: Any = None) -> Change:
        name, box, shape = parameter.name, parameter.box, parameter.like.shape
        is_cast, load = not (load or grid or parameter.is_frozen), load or parameter.load
        if not grid:
            outputs = {(*name, *box): Spec(shape, self.dtype)}
            return Change(
                name, parameter.inputs, outputs, lambda read: [self.cast(name, load(read))], is_cast
            )

        def freeze(read: Read) -> list[np.ndarray]:
            try:
                matrix = frozen_trees.freeze(load(read), self.storage, grid, "")
            except ValueError:
                raise WeightFileError(
                    f"{self._label(name)!r} holds an inf or a NaN, which {self.storage} cannot "
                    "store. Leave that tensor as it is with --keep."
                ) from None
            return [np.asarray(part) for part in matrix.values()]

        parts = frozen_trees.freeze(parameter.like, self.storage, grid, "")
        outputs = {(*name, key, *box): Spec(part.shape, part.dtype) for key, part in parts.items()}
        return Change(name, parameter.inputs, outputs, freeze)

    def _with_compensation(
        self, parameter: _Parameter, grid: Any, compensation: Name
    ) -> Iterator[Change]:
        """The two may stand in different files, so each is a change of its own."""

        def exact(read: Read) -> np.ndarray:
            return np.asarray(exact_weight(parameter.load(read), read(compensation), "float32"))

        def weight(read: Read) -> list[np.ndarray]:
            value = exact(read)
            rounded = self.cast(parameter.name, value)
            return [np.asarray(stored_anew(value, rounded, read(compensation))[0])]

        def rest(read: Read) -> list[np.ndarray]:
            like = np.zeros((), np.float32 if grid else self.dtype)
            return [np.asarray(stored_anew(exact(read), like, read(compensation))[1])]

        change = self._change(parameter, grid, exact)
        yield change if grid else dataclasses.replace(change, compute=weight)
        yield Change(compensation, [compensation], {compensation: self.specs[compensation]}, rest)


def _copy(name: Name, read: Read) -> list[np.ndarray]:
    return [read(name)]


def _parameters(specs: Mapping[Name, Spec]) -> Iterator[_Parameter]:
    """Other 8-bit and 4-bit tensors are none: they mean nothing without the scales beside them."""
    beneath = collections.Counter(name[:n] for name in specs for n in range(len(name)))
    matrices: dict[tuple[Name, Name], dict[str, Any]] = collections.defaultdict(dict)
    for name, spec in specs.items():
        is_boxed = name[1:][-1:] == ("value",) and beneath[name[:-1]] == 1
        stem, box = (name[:-1], name[-1:]) if is_boxed else (name, ())
        if stem and frozen_trees.is_part(stem[-1]):
            matrices[stem[:-1], box][stem[-1]] = jax.ShapeDtypeStruct(*spec)
        elif spec.dtype in _STORAGE_DTYPES:
            yield _Parameter(stem, box, {"": jax.ShapeDtypeStruct(*spec)})
    for (name, box), parts in matrices.items():
        if not frozen_trees.is_frozen(parts) or beneath[name] != 2:
            raise ValueError(
                f"{'/'.join(name)!r} is not the codes and the scales of one frozen matrix. If the "
                "checkpoint has several files, name their index."
            )
        yield _Parameter(name, box, parts)
