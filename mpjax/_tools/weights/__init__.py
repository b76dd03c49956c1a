"""Rewriting a file of weights in another storage dtype, for `mpjax convert`."""
