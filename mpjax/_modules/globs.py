"""Globs over module paths, in which `*` stops at a slash and `**` crosses it."""

import dataclasses
import re
from collections.abc import Sequence

from mpjax._formats.typos import quoted

MAX_LENGTH = 1024

_TOKEN = re.compile(r"\*\*+|\*|\?|\[!?\]?[^\]]*\]|.", re.DOTALL)
_ANY_MODULES = "**/"  # It also matches no module at all, as in .gitignore.
_ACROSS = {"**": ".*?", _ANY_MODULES: "(?:.*?/)??"}
_WITHIN = {"*": "[^/]*?"}


def escape_path(path: str) -> str:
    """The rule key that matches exactly the module path `path`, whatever characters it has."""
    return re.sub(r"([*?\[])", r"[\1]", path)


@dataclasses.dataclass(frozen=True)
class Glob:
    """A compiled rule key.

    Attributes:
        text: The key as written.
        is_exact: Whether it can match only one path.
    """

    text: str
    is_exact: bool
    # Not compared, since a pickle holds the patterns of the release that wrote it.
    _whole: re.Pattern[str] = dataclasses.field(compare=False)
    _segments: tuple[re.Pattern[str] | None, ...] = dataclasses.field(compare=False)  # None: `**`

    @classmethod
    def compile(cls, text: str) -> "Glob":
        if len(text) > MAX_LENGTH:
            raise ValueError(
                f"The rule {quoted(text)} has {len(text):,} characters, and the limit is "
                f"{MAX_LENGTH:,}."
            )
        segments = text.split("/") if text else []
        if "" in segments:
            meant = "/".join(filter(None, segments))
            raise ValueError(f"The rule {quoted(text)} has a stray slash. Write {quoted(meant)}.")
        tokens = []
        for segment in segments[:-1]:
            tokens += [_ANY_MODULES] if segment == "**" else [*_tokens(segment), "/"]
        tokens += _tokens(text.rpartition("/")[2])
        try:
            return cls(
                text,
                not any(map(_is_wildcard, _TOKEN.findall(text))),
                _compile(tokens),
                tuple(None if "**" in s else _compile(_tokens(s)) for s in segments),
            )
        except re.error as error:
            raise ValueError(
                f"The rule {quoted(text)} is no valid glob: {error.msg}. Brackets hold a set of "
                "characters, as in 'blocks_[0-3]'."
            ) from None

    def matches(self, path: Sequence[str]) -> bool:
        if not path:
            return self.text in ("", "**")
        return self._whole.fullmatch("/".join(path)) is not None

    def could_match_inside(self, path: Sequence[str]) -> bool:
        """Whether some module beneath `path` might match."""
        names = "/".join(path).split("/") if path else []
        for segment, name in zip(self._segments, names, strict=False):
            if segment is None:
                return True
            if not segment.fullmatch(name):
                return False
        return len(self._segments) > len(names)


def _is_wildcard(token: str) -> bool:
    return token[0] in "*?" or len(token) > len("[x]")


def _tokens(segment: str) -> list[str]:
    return [token[:2] if token[0] == "*" else token for token in _TOKEN.findall(segment)]


def _compile(tokens: list[str]) -> re.Pattern[str]:
    """Each wildcard takes as little as it can, and is never asked again, as in `fnmatch`.

    Plain backtracking takes exponential time over a glob such as `*a*a*a*b`.
    """
    pattern = ""
    for across, run in _split([*tokens, ""], _ACROSS):
        pieces = (
            f"(?>{within}{''.join(map(_translate, p))})" for within, p in _split(run, _WITHIN)
        )
        pattern += f"(?>{across}{''.join(pieces)})"
    return re.compile(pattern, re.DOTALL)


def _split(tokens: list[str], wildcards: dict[str, str]) -> list[tuple[str, list[str]]]:
    """Each wildcard's pattern, with the tokens from there to the next."""
    runs: list[tuple[str, list[str]]] = [("", [])]
    for token in tokens:
        if token in wildcards:
            runs.append((wildcards[token], []))
        else:
            runs[-1][1].append(token)
    return runs


def _translate(token: str) -> str:
    """The empty token stands for the end of the path."""
    if len(token) <= 1:
        return {"": r"\Z", "?": "[^/]"}.get(token, re.escape(token))
    is_negated = token.startswith("[!")
    members = "-".join(map(re.escape, token[1 + is_negated : -1].split("-")))
    return f"(?!/)[{'^' * is_negated}{members}]"
