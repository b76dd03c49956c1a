"""`mpjax check`: are the numbers right on this device, and how fast is a step?"""

from mpjax._tools.check.command import run

__all__ = ["run"]
