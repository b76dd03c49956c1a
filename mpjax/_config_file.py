"""Reading a YAML, JSON or TOML config, however an editor saved it."""

import itertools
import json
import os
import pathlib
import re
import tomllib
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

MAX_BYTES = 4 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 100
MAX_DIGITS = 1000

_TOO_MANY = f"it has too many values: the limit is {MAX_VALUES:,}, with all aliases written out."
_TOO_DEEP = f"it is nested too deep: the limit is {MAX_DEPTH} levels."
_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_MAX_CAUSE = 300
_YAML_TAG = "tag:yaml.org,2002:"
_DEEP_TOML_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}"""
)
_INDENT_AND_KEY = re.compile(r"""^[ \t\xa0]*([\w"'*/.-]+[ \xa0]*[:=][ \xa0]*)?""", re.MULTILINE)
_YAML_HINTS = {
    "alias": " Put quotes around a glob that starts with *.",
    "cannot start any token": " Indent with spaces, not tabs, and leave out any ``` fence.",
    "nesting depth": f" The limit is {MAX_DEPTH} levels.",
}


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a YAML, JSON or TOML file, chosen by its suffix, into plain values.

    Unlike the bare parsers it takes a byte-order mark, UTF-16 and any line ends, drops space
    around keys, reads YAML's `1e-3` as a number, and refuses a key that is set twice.

    Example:
        >>> config = load("experiment.yaml")  # doctest: +SKIP
        >>> model = mpjax.wrap(model, config["precision"], config["rules"])  # doctest: +SKIP

    Raises:
        ValueError: The file is not a valid config, or is beyond 4 MiB, 200,000 values or 100
            levels. The message names it and the cause.
        OSError: It cannot be opened.
    """
    file = pathlib.Path(path)
    if (suffix := file.suffix.lower()) not in _SUFFIXES:
        raise ValueError(f"{file}: a config's name must end in {', '.join(_SUFFIXES)}.")
    with file.open("rb") as reader:
        data = reader.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{file}: it is too large: the limit is {MAX_BYTES >> 20} MiB.")
    try:
        config = _tidy_keys(_parse(_decode(data), suffix), itertools.count(1))
    except Exception as error:  # PyYAML lets through whatever a tag's constructor raises.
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
    if "\xa0" not in text:
        return text
    # Text copied from a web page has no-break spaces. As indentation, YAML would read them as
    # part of the key, and move it out of its section with no error.
    return _INDENT_AND_KEY.sub(lambda match: match[0].replace("\xa0", " "), text)


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for written, value in pairs:
        key = written.strip() if isinstance(written, str) else written
        if key in mapping:
            raise ValueError(f"{repr(key)[:100]} is set twice. Keep one.")
        mapping[key] = value
    return mapping


def _tidy_keys(value: Any, counter: Iterator[int], depth: int = 1) -> Any:
    if next(counter) > MAX_VALUES:
        raise ValueError(_TOO_MANY)
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, list):
        return [_tidy_keys(item, counter, depth + 1) for item in value]
    return _unique((key, _tidy_keys(item, counter, depth + 1)) for key, item in value.items())


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        cause = f"{error.context} {error.problem}"
        hint = "".join(hint for sign, hint in _YAML_HINTS.items() if sign in cause)
        return f"line {error.problem_mark.line + 1}: {str(error.problem)[:_MAX_CAUSE]}.{hint}"
    if isinstance(error, json.JSONDecodeError):
        return f"{error}. JSON has no comments, no comma after a last item and no ``` fence."
    cause = " ".join(str(error)[:_MAX_CAUSE].split())
    return f"{cause}. Leave out any ``` fence." if cause.startswith("Invalid statement") else cause


# libyaml, where PyYAML has it, also takes a tab after a colon or at the end of a line.
class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._merged: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Checks a mapping's own keys, before a merge puts those that they override beside them."""
        if node not in self._merged:
            self._merged.add(node)
            keys = (key for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            _unique((self._key(key), None) for key in keys)
            super().flatten_mapping(node)

    def _key(self, node: yaml.ScalarNode) -> Any:
        return self.construct_object(node) if node.tag in self.yaml_constructors else node.value

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_YAML_TAG)
        # A number in base 60, such as 1:30:00, takes the square of its length to read.
        if kind in ("int", "float") and len(self.construct_scalar(node)) > MAX_DIGITS:
            problem = f"a number is too long: the limit is {MAX_DIGITS:,} digits"
        else:
            try:
                return super().construct_object(node, deep)
            except (ValueError, LookupError, AttributeError, ArithmeticError):
                problem = f"this is no valid {kind}. For text, use quotes and no tag"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Loader.add_implicit_resolver(
    f"{_YAML_TAG}float", re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)[eE][-+]?\d++$"), "-+.0123456789"
)


def _parse(text: str, suffix: str) -> Any:
    if suffix == ".json":
        return json.loads(text, object_pairs_hook=_unique) if text.strip() else None
    if suffix == ".toml":
        if _DEEP_TOML_KEY.search(text):  # tomllib takes the square of a dotted key's length.
            raise ValueError(_TOO_DEEP)
        return tomllib.loads(text)
    _check_yaml_size(text)
    return yaml.load(text, _Loader)


def _check_yaml_size(text: str) -> None:
    """Counts before anything is built: aliases multiply, and libyaml crashes on deep nesting."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in opened):
                raise ValueError("an alias stands inside the value that it names.")
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if len(opened) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if count > 2 * MAX_VALUES:  # Keys are counted here too.
            raise ValueError(_TOO_MANY)
