"""Putting a function under a policy: a wide trace, and then the passes in `passes.py`."""

from mpjax._autocast.requests import Edge
from mpjax._autocast.transform import Outcome, run_function, run_under
from mpjax._autocast.widening import allowing_a_clash

__all__ = ["Edge", "Outcome", "allowing_a_clash", "run_function", "run_under"]
