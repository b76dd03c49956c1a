"""Reports, rule search, conversion and the command line."""

from mpjax._tools.convert import convert
from mpjax._tools.fitting import fit_memory
from mpjax._tools.inspection.entry import inspect
from mpjax._tools.master import master_weights
from mpjax._tools.tuning.entry import tune

__all__ = ["convert", "fit_memory", "inspect", "master_weights", "tune"]
