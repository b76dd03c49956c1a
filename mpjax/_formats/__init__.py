"""Number formats and rounding: the layer that knows dtypes and devices."""

from mpjax._formats.format import Format, get_format
from mpjax._formats.precision import Precision

__all__ = ["Format", "Precision", "get_format"]
