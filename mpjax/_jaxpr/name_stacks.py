"""Carrying records through JAX's traces, on its name stack. No other module touches that.

A record rides as an entry that prints as nothing, so a profile shows the author's names alone, and
no name of theirs can be taken for one of ours.
"""

import dataclasses
import functools
from contextlib import AbstractContextManager
from typing import Any

from jax.extend import source_info_util

from mpjax._jaxpr import compat
from mpjax._jaxpr.record import Record


@dataclasses.dataclass(frozen=True)
class _Entry:
    record: Record
    names: int  # How many entries before it are the record's own, and so tell nothing new.
    name = ""

    def wrap(self, names: list[str]) -> None:
        """JAX asks each entry to add its text to an operation's name."""


def recording(record: Record, traceback: Any = None) -> AbstractContextManager:
    """Gives all that is traced inside this record, and perhaps a source line."""
    entries: Any = (*record.names, _Entry(record._replace(names=()), len(record.names)))
    stack = source_info_util.current_name_stack() + source_info_util.NameStack(entries)
    return source_info_util.user_context(traceback, name_stack=stack)


def read_record(source: source_info_util.SourceInfo, outer: Record) -> Record:
    """The record of an equation, in a body of a node that has `outer`."""
    return _read(source.name_stack.stack, outer)


@functools.lru_cache(maxsize=64)  # Neighbouring equations have one stack.
def _read(entries: tuple[Any, ...], outer: Record) -> Record:
    record, names = outer, []
    ours = [(i, entry) for i, entry in enumerate(entries) if isinstance(entry, _Entry)]
    known = {position for i, entry in ours for position in range(i - entry.names, i)}
    for position, entry in enumerate(entries):
        if isinstance(entry, _Entry):
            record = entry.record.within(record)
            continue
        names.append(entry)
        if compat.is_transposition(entry):
            record = record._replace(is_backward=True)
        elif compat.is_recomputation(entry) and record.is_backward and position not in known:
            record = record._replace(is_recomputed=True)
    return record._replace(names=tuple(names))


def scopes_of(record: Record) -> list[str]:
    """The `jax.named_scope`s around a node, from its own graph in."""
    scopes = filter(compat.is_scope, record.names)
    return [s.name for s in scopes if not (record.is_recomputed and compat.is_recomputation(s))]
