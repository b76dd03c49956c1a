"""Reading a YAML, JSON or TOML config, however an editor saved it."""

import json
import os
import pathlib
import re
import tomllib
from collections.abc import Callable, Iterable
from typing import Any

import yaml

_INDENT_AND_KEY = re.compile(r"""^[ \t\xa0]*([\w"'*/.-]+[ \xa0]*[:=][ \xa0]*)?""", re.MULTILINE)
_YAML_HINTS = {
    "alias": " Put quotes around a glob that starts with *.",
    "cannot start any token": " Indent with spaces, not tabs, and leave out any ``` fence.",
}


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a YAML, JSON or TOML file, chosen by its suffix, into plain values.

    Unlike the bare parsers it takes a byte-order mark, UTF-16 and any line ends, drops space
    around keys, reads YAML's `1e-3` as a number, and refuses a key that is set twice.

    Example:
        >>> config = load("experiment.yaml")  # doctest: +SKIP
        >>> model = mpjax.wrap(model, config["precision"], config["rules"])  # doctest: +SKIP

    Raises:
        ValueError: The file is not a valid config. The message names it and the cause.
    """
    file = pathlib.Path(path)
    parse = _PARSERS.get(file.suffix.lower())
    if parse is None:
        raise ValueError(f"{file}: a config's name must end in {', '.join(_PARSERS)}.")
    try:
        config = _tidy_keys(parse(_decode(file.read_bytes())))
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{file}: {_explain(error)}") from None
    if not isinstance(config, dict) or not config:
        raise ValueError(f"{file}: expected keys with values, such as precision: bf16/f32.")
    return config


def _decode(data: bytes) -> str:
    try:
        # JSON's detector tells the UTF encodings apart, with or without a byte-order mark.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    text = re.sub(r"\r+\n?", "\n", text)
    # Text copied from a web page has no-break spaces. As indentation, YAML would read them as
    # part of the key, and move it out of its section with no error.
    return _INDENT_AND_KEY.sub(lambda match: match[0].replace("\xa0", " "), text)


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for written, value in pairs:
        key = written.strip() if isinstance(written, str) else written
        if key in mapping:
            raise ValueError(f"{key!r} is set twice. Keep one.")
        mapping[key] = value
    return mapping


def _tidy_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return _unique((key, _tidy_keys(item)) for key, item in value.items())
    return [_tidy_keys(item) for item in value] if isinstance(value, list) else value


def _explain(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        cause = f"{error.context} {error.problem}"
        hint = "".join(hint for sign, hint in _YAML_HINTS.items() if sign in cause)
        return f"line {error.problem_mark.line + 1}: {error.problem}.{hint}"
    if isinstance(error, json.JSONDecodeError):
        return f"{error}. JSON has no comments, no comma after a last item and no ``` fence."
    return " ".join(str(error).split())


# libyaml, where PyYAML has it, also takes a tab after a colon or at the end of a line.
class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def _parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_unique) if text.strip() else None


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
    ".toml": tomllib.loads,
}
