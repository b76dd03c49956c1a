"""What `mpjax convert` shows while it runs and when it is done."""

import contextlib
import pathlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from rich import filesize, progress
from rich.console import Console

from mpjax._formats.matrix_codes import FROZEN
from mpjax._tools.weights.conversion import Conversion
from mpjax._tools.weights.files import convert_checkpoint

LOG_INTERVAL_SECONDS = 5.0
NAMES_SHOWN = 4


def run(source: pathlib.Path, target: pathlib.Path, conversion: Conversion, force: bool) -> None:
    """Converts a checkpoint with progress, and prints what changed."""
    with _terminate_as_interrupt(), _show_progress() as conversion.on_progress:
        outcome = convert_checkpoint(source, target, conversion, force)
    before, after = map(filesize.decimal, (outcome.before, outcome.after))
    frozen = f"{conversion.storage} or " if conversion.storage in FROZEN else ""
    print(
        f"{target}: converted {conversion.converted} of {conversion.total} tensors "
        f"to {frozen}{conversion.dtype}, from {before} to {after}."
    )
    if conversion.compensated:
        print(f"Weights whose compensation was folded in: {conversion.compensated}.")
    if not conversion.converted and not conversion.notes:
        print("Nothing had to change. Of a policy, the second part is the storage dtype.")
    for reason, names in (conversion.notes | outcome.notes).items():
        print(f"{reason}: {_some(names)}.")
    if conversion.flushed:
        print(f"Values too small for {conversion.dtype}, now zero: {conversion.flushed:,}.")
    if conversion.non_finite:
        print(
            f"Values that were infinite or NaN already, and still are: {conversion.non_finite:,}."
        )


def _some(names: Sequence[str]) -> str:
    rest = len(names) - NAMES_SHOWN
    return ", ".join(map(repr, sorted(names)[:NAMES_SHOWN])) + (f" and {rest} more" * (rest > 0))


@contextlib.contextmanager
def _show_progress() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _log_progress()
        return
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    with progress.Progress("Converting", *columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _log_progress() -> Callable[[int, int], None]:
    last = time.monotonic()

    def log(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= LOG_INTERVAL_SECONDS:
            last = time.monotonic()
            print(f"Converting: {filesize.decimal(done)} of {filesize.decimal(total)}", flush=True)

    return log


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
