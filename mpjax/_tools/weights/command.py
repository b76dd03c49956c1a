"""`mpjax convert`: writing a conversion whole or not at all, and saying what it did."""

import contextlib
import json
import os
import pathlib
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from rich import filesize, progress
from rich.console import Console

from mpjax._formats.matrix_codes import FROZEN
from mpjax._formats.precision import Precision
from mpjax._tools.weights import model_config, msgpack_file, safetensors_file
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.destination import Destination
from mpjax._tools.weights.export import export
from mpjax._tools.weights.source import ORBAX_MARKS, Source
from mpjax._tools.weights.staging import Access, flush, move_into_place, staging
from mpjax._tools.weights.tensors import WeightFileError, blaming

LOG_INTERVAL_SECONDS = 5.0
NAMES_SHOWN = 4
_FILES = {".safetensors": safetensors_file, ".json": safetensors_file, ".msgpack": msgpack_file}


def run(source: pathlib.Path, target: pathlib.Path, conversion: Conversion, force: bool) -> None:
    """Writes `source`, converted, to `target`. Only with `force` does it replace anything.

    Raises:
        WeightFileError: With the name of the file at fault and the cause. `target` is untouched.
    """
    with _terminate_as_interrupt(), _show_progress() as conversion.on_progress:
        old = Source(source)
        after, fates, has_config = _write(old, target, conversion, force)
    frozen = f"{conversion.storage} or " if conversion.storage in (*FROZEN, Precision.FP8) else ""
    print(
        f"{target}: converted {conversion.converted} of {len(conversion.specs)} tensors "
        f"to {frozen}{conversion.dtype}, from {_size(old.parts)} to {after}."
    )
    if conversion.compensated:
        print(f"Weights whose compensation was folded in: {conversion.compensated}.")
    if not conversion.converted and not conversion.notes:
        print("Nothing had to change. Of a policy, the second part is the storage dtype.")
    for reason, names in (conversion.notes | fates).items():
        if names:
            print(f"{reason}: {_some(names)}.")
    if conversion.storage is Precision.FP8 and not has_config:
        entry = json.dumps(model_config.quantization_of(conversion))
        print(f"Loaders need this in the model's config.json: {entry}")
    if conversion.flushed:
        print(f"Values too small for {conversion.dtype}, now zero: {conversion.flushed:,}.")
    if conversion.non_finite:
        print(
            f"Values that were infinite or NaN already, and still are: {conversion.non_finite:,}."
        )


def _write(
    old: Source, target: pathlib.Path, conversion: Conversion, force: bool
) -> tuple[str, dict[str, list[Any]], bool]:
    """Returns the size of the new weights, the other files by their fate, and whether a config
    describes the weights.
    """
    place = Destination(old, target)
    if conversion.storage is Precision.FP8 and place.kind not in (".safetensors", ".json"):
        raise WeightFileError(f"{target}: fp8 is for safetensors. End the name in .safetensors.")
    shards = [file.name for file in old.parts[:-1]] if place.kind == ".json" else []
    place.check([*shards, place.main] if place.main else [], force)
    config = model_config.read(old, conversion.storage) if place.is_folder else None
    # From here an OSError is far more likely to be a full disk than an unreadable input.
    beside = target if place.is_folder and target.exists() else target.parent
    with blaming(target, (OSError,)), staging(beside, target.name) as folder:
        new = folder / "checkpoint"
        # TensorStore reports a full disk as a ValueError.
        of_the_output = blaming(target, (ValueError,) if place.kind == "orbax" else ())
        with of_the_output, blaming(old.weights, (WeightFileError, MemoryError)):
            _write_weights(old, place, new, conversion)
        size = _size(new.rglob("*"))
        copied, left_out = (old.copy_others(new), old.left_out) if place.is_folder else ([], [])
        edited = []
        if (
            config is not None
            and (described := model_config.converted(config, conversion)) != config
        ):
            (new / model_config.NAME).write_text(json.dumps(described, indent=2) + "\n")
            edited = [model_config.NAME]
        flush(new)
        # Loaders go by these, so a folder that has them is complete.
        names = sorted(os.listdir(new), key=lambda name: name in (place.main, *ORBAX_MARKS))
        place.check(names, force)  # Hours may have passed.
        place.set_permissions(new, Access.of(folder).mode)
        replaced, present = place.replaced(names), place.entries()
        if place.home.exists():
            move_into_place({new / name: place.home / name for name in names}, replaced)
        else:
            move_into_place({new: target}, [])
    fates: dict[str, list[Any]] = {
        "Changed to name the new storage": edited,
        "Other files, copied unchanged": [path for path in copied if path not in edited],
        "Not copied, being hidden folders or no regular files": left_out,
        "Removed, being of the old checkpoint": [p.name for p in replaced if p.name not in names],
        "There already, and kept": [path.name for path in set(present) - set(replaced)],
    }
    return size, fates, config is not None


def _write_weights(
    old: Source, place: Destination, new: pathlib.Path, conversion: Conversion
) -> None:
    """Makes the folder `new`, with the converted weights in it."""
    if old.kind == "orbax":
        from mpjax._tools.weights import orbax_folder  # Orbax takes a second to import.
    reader: Any = _FILES.get(old.kind) or orbax_folder
    if place.kind == "orbax":
        return reader.rewrite(old.path, new, conversion)
    new.mkdir()
    writer = _FILES[place.kind]
    if writer is not reader:
        is_flat = writer is safetensors_file
        return export(reader.read(old.weights), new / place.main, writer.save, conversion, is_flat)
    rewrite = writer.rewrite_shards if place.kind == ".json" else writer.rewrite
    return rewrite(old.weights, new / place.main, conversion)


def _size(paths: Iterable[pathlib.Path]) -> str:
    return filesize.decimal(sum(path.stat().st_size for path in paths if path.is_file()))


def _some(names: Collection[object]) -> str:
    shown, rest = sorted(map(str, names))[:NAMES_SHOWN], len(names) - NAMES_SHOWN
    return ", ".join(map(repr, shown)) + (f" and {rest} more" * (rest > 0))


@contextlib.contextmanager
def _show_progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    console, last = Console(stderr=True), time.monotonic()
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress("Converting", *columns, console=console, transient=True)
    task = bar.add_task("", total=None)

    def show(done: int, total: int) -> None:
        nonlocal last
        bar.update(task, completed=done, total=total)
        if not console.is_terminal and time.monotonic() - last >= LOG_INTERVAL_SECONDS:
            last = time.monotonic()
            print(f"Converting: {filesize.decimal(done)} of {filesize.decimal(total)}", flush=True)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield show


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Lets a job that its scheduler stops remove its partial file, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
