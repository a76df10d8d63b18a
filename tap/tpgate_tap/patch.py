"""Wraps methods of single objects, and takes the wrappers off again."""

import functools
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[object, str, Any, Any]] = []

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Calls `around` in the method's place, with the method as its first argument."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self._made.append((owner, name, vars(owner).get(name), wrapper))
        vars(owner)[name] = wrapper

    def remove(self) -> None:
        while self._made:
            owner, name, earlier, wrapper = self._made.pop()
            # A wrapper that someone else has wrapped in turn must stay.
            if vars(owner).get(name) is not wrapper:
                continue
            if earlier is None:
                del vars(owner)[name]
            else:
                vars(owner)[name] = earlier
