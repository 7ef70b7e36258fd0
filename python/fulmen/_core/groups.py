"""Groups by number, which is how a compiled graph names them."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

_numbers = itertools.count()
_groups: WeakValueDictionary[int, Any] = WeakValueDictionary()


def register(group: object) -> int:
    number = next(_numbers)
    _groups[number] = group
    return number


def find(number: int) -> Any:
    if (group := _groups.get(number)) is None:
        raise ValueError("group: expected an open one, got one that has been freed")
    return group
