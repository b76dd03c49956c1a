"""Putting a function under a policy: a wide trace, and then the passes in `passes.py`."""

from mpjax._autocast.attempts import suppress_trace_errors
from mpjax._autocast.misses import OwnDtypeWarning, PerformanceWarning
from mpjax._autocast.precision.requests import BoundaryCast
from mpjax._autocast.transform import PolicyResult, run_function, run_under

__all__ = [
    "BoundaryCast",
    "OwnDtypeWarning",
    "PerformanceWarning",
    "PolicyResult",
    "run_function",
    "run_under",
    "suppress_trace_errors",
]
