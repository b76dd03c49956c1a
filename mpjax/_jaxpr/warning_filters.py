"""Warning filters that hold for one thread, since several may trace at once."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Literal


@contextlib.contextmanager
def filter_warnings(
    action: Literal["ignore", "error"], *categories: type[Warning], module: str = ""
) -> Iterator[None]:
    """Applies `action` to this thread's warnings of `categories`, or to all its warnings.

    `warnings.catch_warnings` swaps the filters of the whole process, and two threads that overlap
    in it leave the wrong ones behind. This adds one filter, whose category matches in no other
    thread, nor afterwards in a copy of the list that another thread has made.
    """
    threads = {threading.get_ident()}

    class InThisThread(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return threading.get_ident() in threads and issubclass(category, categories or Warning)

    own: Any = InThisThread("Filtered", (Warning,), {})
    filters = warnings.filters
    warnings.filterwarnings(action, category=own, module=module)
    try:
        yield
    finally:
        threads.clear()
        for entry in [entry for entry in tuple(filters) if entry[2] is own]:
            filters.remove(entry)  # type: ignore[attr-defined]
