"""What takes the place of a framework's function."""

import functools
import pkgutil
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class StandIn:
    """It equals the function, so tables of functions find either; and it pickles as its name."""

    def __init__(self, place: str) -> None:
        """`place` is the function's dotted name."""
        self.place, self.own = place, pkgutil.resolve_name(place)
        #: A program may keep a stand-in after the patch is undone.
        self.is_active = False
        functools.update_wrapper(self, self.own, updated=())

    def install(self, undoing: ExitStack) -> None:
        self.is_active = True
        undoing.callback(setattr, self, "is_active", False)
        replace(self.place, self, undoing)

    def __get__(self, instance: object, owner: type) -> Any:
        binds = instance is not None and hasattr(self.own, "__get__")
        return types.MethodType(self, instance) if binds else self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self.own)

    def __hash__(self) -> int:
        return hash(self.own)

    def __reduce__(self) -> tuple[Callable[[str], Any], tuple[str]]:
        return pkgutil.resolve_name, (self.place,)

    def __repr__(self) -> str:
        return repr(self.own)


def replace(place: str, value: object, undoing: ExitStack) -> None:
    holder_name, _, name = place.rpartition(".")
    holder = pkgutil.resolve_name(holder_name)
    previous = vars(holder).get(name)

    @undoing.callback
    def restore() -> None:
        if vars(holder).get(name) is not value:
            return  # somebody has wrapped ours since, as MXNet's AMP does
        if previous is None:
            delattr(holder, name)  # it was inherited
        else:
            setattr(holder, name, previous)

    setattr(holder, name, value)
