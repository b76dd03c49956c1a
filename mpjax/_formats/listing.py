"""An enum with members that iteration leaves out, as a sweep over it could not use them."""

import enum
from collections.abc import Iterator
from typing import Any


class PartlyListed(enum.EnumType):
    """The metaclass of an enum whose `__unlisted__` holds the values of those members."""

    __unlisted__: tuple[str, ...]

    def __iter__(cls) -> Iterator[Any]:
        members: Any = cls.__members__.values()
        return (member for member in members if member.value not in cls.__unlisted__)

    def __reversed__(cls) -> Iterator[Any]:
        return reversed([*cls])

    def __len__(cls) -> int:
        return sum(1 for _ in cls)
