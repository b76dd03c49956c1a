"""Which tensors of a file change, how, and the account of what it cost."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from mpjax._formats import tiles
from mpjax._formats.matrix_codes import FROZEN
from mpjax._formats.precision import Precision
from mpjax._optimizer.weights import exact_weight
from mpjax._policy import frozen_trees
from mpjax._policy.leaves import narrows
from mpjax._policy.non_weights import (
    check_names,
    find_non_weights,
    find_quantized,
    find_training_state,
    path_of,
)
from mpjax._policy.parts import Parts
from mpjax._policy.spared import find_spared
from mpjax._tools.master import find_compensation, stored_anew
from mpjax._tools.weights import compressed_tensors
from mpjax._tools.weights.parameters import Parameter, find_parameters
from mpjax._tools.weights.tensors import Change, Name, Read, Spec, WeightFileError

_STATE = "Left alone, being state, tables, scales or scalars and not weights (--all converts them)"
_TRAINING = "Left out, being the state of training (--keep writes it)"
_BATCHES, _FEWEST_BATCH_BYTES, _MOST_BATCH_BYTES = 16, 1 << 20, 1 << 28
_QUANTIZED = "Left alone, being quantized already ({}; start from the unquantized checkpoint)"


@dataclasses.dataclass
class Conversion:
    """One checkpoint's conversion.

    Attributes:
        storage: What the weights are to be stored in.
        keep: Globs over tensor names. A tensor that matches one stays as it is.
        convert_all: Whether to convert what is not a weight as well, and to spare no matrix.
        on_progress: Called with the bytes read so far, and the bytes in all.
        specs: The tensors that the checkpoint holds.
        outputs: Those that the new one holds.
        converted: How many of the former are stored anew.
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
    outputs: Mapping[Name, Spec] = dataclasses.field(default_factory=dict)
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
        is_fp8 = self.storage is Precision.FP8
        return Parts(Precision.FP32, Precision.BF16 if is_fp8 else self.storage).unfrozen.jax_dtype

    def plan(
        self, specs: Mapping[Name, Spec], separator: str = "/", is_export: bool = False
    ) -> list[Change]:
        """The changes to make. Each tensor is the input of one, which may only copy it.

        An export leaves out the state of training.
        """
        self.specs, self._separator = specs, separator
        try:
            check_names(specs)
            dtypes = {name: spec.dtype for name, spec in specs.items()}
            left_out = find_training_state(dtypes) - self._kept(specs) if is_export else set()
            changes = [c for c in self._changes(specs, left_out) if left_out.isdisjoint(c.inputs)]
        except ValueError as error:
            raise WeightFileError(str(error)) from None
        self.note_all(_TRAINING, left_out)
        self.outputs = {name: spec for change in changes for name, spec in change.outputs.items()}
        self._bytes_in_all = sum(specs[name].nbytes for name in specs.keys() - left_out)
        return changes

    def in_batches(
        self, changes: Sequence[Change], fetch: Callable[[Collection[Name]], Read]
    ) -> Iterator[dict[Change, Sequence[np.ndarray]]]:
        """Computes the changes' outputs, a small share of the checkpoint at a time.

        A store such as Orbax's takes far longer for many small requests than for a few large ones.
        """
        most = min(max(self._bytes_in_all // _BATCHES, _FEWEST_BATCH_BYTES), _MOST_BATCH_BYTES)
        batch, size = list[Change](), 0
        for change in changes:
            batch.append(change)
            size += sum(self.specs[name].nbytes for name in change.inputs)
            if size >= most or change is changes[-1]:
                yield self._apply_all(batch, fetch)
                batch, size = [], 0

    def _apply_all(
        self, changes: Sequence[Change], fetch: Callable[..., Read]
    ) -> dict[Change, Any]:
        read = fetch({name for each in changes for name in (*each.inputs, *each.also_reads)})
        return {change: self.apply(change, read) for change in changes}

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
            # Far faster than arithmetic on 16 bits, and enough for most tensors.
            bits = result.view(f"u{result.itemsize}") & (1 << 8 * result.itemsize - 1) - 1
            if not bits.all():
                self.flushed += int(np.count_nonzero(values[bits == 0] != 0))
            if bits.max(initial=0) < np.array(np.inf, self.dtype).view(bits.dtype):
                return result
            was_finite = np.isfinite(values)
            overflowed = was_finite & ~np.isfinite(result)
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

    def note_all(self, reason: str, names: Iterable[Name]) -> None:
        for name in names:
            self._note(reason, name)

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

    def _changing(
        self, specs: Mapping[Name, Spec], left_out: Collection[Name]
    ) -> Iterator[tuple[Parameter, Any]]:
        """Each parameter to store anew, with the shape of its scales if it is to be frozen."""
        dtypes = {name: spec.dtype for name, spec in specs.items()}
        kept, quantized = self._kept(specs), find_quantized(dtypes)
        if self.storage is Precision.FP8:
            _check_for_fp8(specs, quantized)
        for name, kind in quantized.items():
            self._note(_QUANTIZED.format(kind), name)
        others = find_non_weights(dtypes)
        parameters = [
            each
            for each in find_parameters(specs)
            if each.inputs[0] not in quantized and each.inputs[0] not in left_out
        ]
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

    def _would_round_a_scalar(self, parameter: Parameter) -> bool:
        """A lone number outside `params` may be a setting, and rounding it saves nothing."""
        is_lone = parameter.like.shape == () and "params" not in path_of(parameter.name)
        return is_lone and narrows(parameter.like.dtype, self.dtype)

    def _grid(self, parameter: Parameter, spared: str | None) -> Any:
        name, shape = parameter.name, parameter.like.shape
        if self.storage is Precision.FP8 and compressed_tensors.is_linear(name, shape):
            if not spared:
                return (shape[0], 1)
            self._note(f"Not in fp8, being {spared} (--all converts it)", name)
        if self.storage not in FROZEN:
            return None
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

    def _changes(self, specs: Mapping[Name, Spec], left_out: Collection[Name]) -> Iterator[Change]:
        changing = {each.inputs[0]: (each, grid) for each, grid in self._changing(specs, left_out)}
        if self.storage is Precision.FP8 and not any(grid for _, grid in changing.values()):
            raise WeightFileError(
                "it holds no layer for fp8, which loaders take only for a matrix that is named "
                "and laid out as in PyTorch: 'layer.weight', of shape (outputs, inputs)."
            )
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

    def _is_stored(self, parameter: Parameter, grid: Any) -> bool:
        if parameter.is_frozen:
            return frozen_trees.precision_of(parameter.parts) is self.storage
        return not grid and parameter.like.dtype == self.dtype

    def _change(self, parameter: Parameter, grid: Any, load: Any = None) -> Change:
        name, box, shape = parameter.name, parameter.box, parameter.like.shape
        is_cast, load = not (load or grid or parameter.is_frozen), load or parameter.load
        if not grid:
            outputs = {(*name, *box): Spec(shape, self.dtype)}
            return Change(
                name, parameter.inputs, outputs, lambda read: [self.cast(name, load(read))], is_cast
            )

        if self.storage is Precision.FP8:
            scales = (*name[:-1], name[-1] + compressed_tensors.SCALE_SUFFIX)
            outputs = {
                (*name, *box): Spec(shape, compressed_tensors.CODES),
                (*scales, *box): Spec(grid, compressed_tensors.SCALES),
            }
        else:
            parts = frozen_trees.freeze(parameter.like, self.storage, grid, "")
            outputs = {(*name, key, *box): Spec(x.shape, x.dtype) for key, x in parts.items()}
        return Change(
            name, parameter.inputs, outputs, lambda read: self._quantize(name, load(read), grid)
        )

    def _quantize(self, name: Name, matrix: np.ndarray, grid: Any) -> Sequence[np.ndarray]:
        try:
            if self.storage is Precision.FP8:
                return compressed_tensors.quantize(matrix)
            parts = frozen_trees.freeze(matrix, self.storage, grid, "")
        except ValueError:
            raise WeightFileError(
                f"{self._label(name)!r} holds an inf or a NaN, which {self.storage} cannot "
                "store. Leave that tensor as it is with --keep."
            ) from None
        return [np.asarray(part) for part in parts.values()]

    def _with_compensation(
        self, parameter: Parameter, grid: Any, compensation: Name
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

        change = dataclasses.replace(
            self._change(parameter, grid, exact), also_reads=[compensation]
        )
        yield change if grid else dataclasses.replace(change, compute=weight)
        outputs = {compensation: self.specs[compensation]}
        yield Change(compensation, [compensation], outputs, rest, also_reads=parameter.inputs)


def _check_for_fp8(specs: Mapping[Name, Spec], quantized: Mapping[Name, str]) -> None:
    """One config describes all the quantized layers, so there must be no others."""
    scales = [name for name in specs if path_of(name)[-1:] == ("weight_scale",)]
    if quantized or scales:
        raise WeightFileError(
            f"{'.'.join(min(quantized or scales))!r} is quantized already. Start from the "
            "unquantized checkpoint."
        )
    compressed_tensors.check_layout(specs)


def _copy(name: Name, read: Read) -> list[np.ndarray]:
    return [read(name)]
