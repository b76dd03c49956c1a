"""Reports, rule search, conversion and the command line."""

__all__: list[str] = []
