"""Globs over module paths, in which `*` stops at a slash and `**` crosses it."""

import dataclasses
import re
from collections.abc import Sequence

_TOKEN = re.compile(r"\*\*+|\*|\?|\[!?\]?[^\]]*\]|.", re.DOTALL)
_WILDCARDS = {"*": "[^/]*", "?": "[^/]"}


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
    _whole: re.Pattern[str]
    _segments: tuple[re.Pattern[str] | None, ...]  # None stands for one that holds `**`

    @classmethod
    def compile(cls, text: str) -> "Glob":
        segments = text.split("/") if text else []
        if "" in segments:
            meant = "/".join(filter(None, segments))
            raise ValueError(f"The rule {text!r} has a stray slash. Write {meant!r}.")
        # A leading or inner `**/` also matches no module at all, as in .gitignore.
        whole = "".join(
            "(?:.*/)?" if segment == "**" else _translate(segment) + "/"
            for segment in segments[:-1]
        ) + "".join(map(_translate, segments[-1:]))
        try:
            return cls(
                text,
                not any(map(_is_wildcard, _TOKEN.findall(text))),
                re.compile(whole, re.DOTALL),
                tuple(None if "**" in s else re.compile(_translate(s)) for s in segments),
            )
        except re.error as error:
            raise ValueError(
                f"The rule {text!r} is no valid glob: {error.msg}. Brackets hold a set of "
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


def _translate(segment: str) -> str:
    return "".join(map(_translate_token, _TOKEN.findall(segment)))


def _translate_token(token: str) -> str:
    if token.startswith("**"):
        return ".*"
    if len(token) == 1:
        return _WILDCARDS.get(token, re.escape(token))
    is_negated = token.startswith("[!")
    members = "-".join(map(re.escape, token[1 + is_negated : -1].split("-")))
    return f"(?!/)[{'^' * is_negated}{members}]"
