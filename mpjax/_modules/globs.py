"""Globs over module paths, in which `*` stops at a slash and `**` crosses it."""

import dataclasses
import re
from collections.abc import Sequence

from mpjax._formats.typos import quoted

MAX_LENGTH = 1024

_TOKEN = re.compile(r"(?<![^/])\*\*/|\*\*+|\[!?\]?[^\]/]*\]|.", re.DOTALL)
# Each wildcard takes as little as it can, and is never asked again, as in `fnmatch`: plain
# backtracking takes exponential time over a glob such as `*a*a*a*b`. So `*` ends an atomic group
# and starts the next, and `**` does the same to a group around those too.
_WILDCARDS = {
    "?": "[^/]",
    "*": ")(?>[^/]*?",
    "**": "))(?>.*?(?>",
    "**/": "))(?>(?:.*?/)??(?>",  # It also matches no module at all, as in .gitignore.
}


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
    # Not compared, since a pickle holds the pattern of the release that wrote it.
    _whole: re.Pattern[str] = dataclasses.field(compare=False)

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
        tokens = ["**" if token.startswith("***") else token for token in _TOKEN.findall(text)]
        is_exact = not any(token in _WILDCARDS or len(token) > len("[x]") for token in tokens)
        pattern = rf"(?>(?>{''.join(map(_translate, tokens))}\Z))"
        try:
            return cls(text, is_exact, re.compile(pattern, re.DOTALL))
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
        segments = self.text.split("/") if self.text else []
        for segment, name in zip(segments, names, strict=False):
            if "**" in segment:
                return True
            if not Glob.compile(segment).matches([name]):
                return False
        return len(segments) > len(names)


def _translate(token: str) -> str:
    if len(token) == 1 or token in _WILDCARDS:
        return _WILDCARDS.get(token, re.escape(token))
    is_negated = token.startswith("[!")
    members = "-".join(map(re.escape, token[1 + is_negated : -1].split("-")))
    return f"(?!/)[{'^' * is_negated}{members}]"
