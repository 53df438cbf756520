"""A framework's native library, which serves its operators and the tvmops functions."""

import contextlib
import ctypes
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tvmops.compiler import cache
from tvmops.device import Device
from tvmops.errors import InputError, TvmopsError
from tvmops.frontends.call import Array, Arrays, Call, Runner
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import Shape
from tvmops.ops.operator import Operator, Workload
from tvmops.runtime import counters, loading, modes, native_runtime, routing, table
from tvmops.runtime.policy import Caller
from tvmops.runtime.routing import Lowered, Router

_CHECK_SECONDS = 300


class Functions(NamedTuple):
    """See runtime/native/functions.h."""

    find: Callable[[Operator, Arrays, tuple[Any, ...]], Array]
    contains: Callable[[Operator, Arrays, tuple[Any, ...]], object]
    insert: Callable[[Operator, Arrays, tuple[Any, ...], int], None]
    run: Callable[[int, Arrays], Array]


class Owner(Protocol):
    """The framework's adapter."""

    name: str

    def caller(self, call: Call, has_operator: bool | None = None) -> Caller: ...


class Declined(Exception):
    """No kernel can serve the call. The text says why, or is empty if it is not even counted."""


class Hook(ABC):
    #: The operators that it replaces, by their numbers in its keys.
    operators: Sequence[str]
    #: Whether a caller can ask for a result to be added to its array.
    may_accumulate = False
    #: What `exercise` asks for, each with its kernel's scalars.
    exercised: set[tuple[str, tuple[float, ...]]]

    def __init__(self, framework: Owner) -> None:
        self._framework, self.name = framework, framework.name
        self.functions: Functions | None = None
        self._library: ctypes.CDLL | None = None
        self._has_replaced = False
        self.failure = ""  # why it has stood down
        self._lock = threading.RLock()

    @abstractmethod
    def recipe(self) -> native_runtime.Library: ...

    @abstractmethod
    def open(self, library: ctypes.CDLL) -> Sequence[Any]:
        """Prepare the library, and return its `Functions`."""

    @abstractmethod
    def replace_operators(self, library: ctypes.CDLL, number: int) -> None:
        """`number` begins this hook's keys."""

    @abstractmethod
    def lower(self, operator: int, key: list[int]) -> tuple[Lowered, Sequence[Device]]:
        """The call that the rest of a key describes, and the devices that it may run on."""

    @abstractmethod
    def exercise(self) -> None:
        """Call operators with telling parameters, and raise if a result is wrong."""

    @abstractmethod
    def layout(self, shape: Shape, dtype: str) -> table.Layout: ...

    def result_layout(self, call: Call, first: Array) -> table.Layout:
        return self.layout(call.result_shape, call.dtype)

    @abstractmethod
    def helper(self, call: Call, outputs: Sequence[str]) -> Callable[..., Any]:
        """For a function's route that has kernels. See the framework's native/ folder."""

    @abstractmethod
    def as_backward(self, call: Call, gradient: Runner) -> Callable[..., Any]:
        """A user's gradient as the function of a backward route. See the native/ folder."""

    @abstractmethod
    def recorded_contraction(self, call: Call, mode: modes.Mode) -> tuple[Runner, int] | None:
        """The framework's operator, recorded by its autograd and served in this mode both ways.

        With the mode's number to call it under. None if no replaced operator computes the call.
        """

    @abstractmethod
    def variants(self, workload: Workload, device: Device) -> Iterable[Problem]:
        """The other forms in which the framework's operators ask for the workload."""

    def is_built(self) -> bool:
        with contextlib.suppress(TvmopsError):
            return bool(self.recipe().find())
        return False

    def build(self, anew: bool = False) -> Path:
        """A library that crashes or misreads this build of the framework never enters the cache."""
        from tvmops.worker import Worker

        with self._lock, contextlib.closing(Worker()) as checker:
            if anew or not self.is_built():
                logging.getLogger("tvmops").warning(
                    "tvmops: building its hook for %s, once", self.name
                )
                checker.start_importing(type(self._framework).__module__)

            def check(draft: Path) -> None:
                checker.call(_check, self._framework, draft, timeout=_CHECK_SECONDS)

            native_runtime.build()
            return self.recipe().build(check, anew).path

    def load(self) -> Functions | None:
        """None, after one warning, if it cannot be built or trusted."""
        with self._lock:
            if not (self.functions or self.failure):
                with self._standing_down():
                    cache.loaded(self._load, self.build(), lambda: self.build(anew=True))
        return self.functions

    def install(self) -> bool:
        """Replace the framework's operators. They act as its own until a patch is in force."""
        with self._lock:
            if self.load() and not (self._has_replaced or self.failure):
                with self._standing_down():
                    self._replace()
        return self._has_replaced

    def _load(self, path: Path) -> None:
        table.start()
        self._library = ctypes.PyDLL(str(path))
        self.functions = Functions(*self.open(self._library))

    def _replace(self) -> None:
        assert self._library
        table.deciders.append(self._decide)
        self.replace_operators(self._library, len(table.deciders) - 1)
        self._has_replaced = True

    @contextlib.contextmanager
    def _standing_down(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, OSError, TvmopsError) as error:
            lines = str(error).splitlines()
            self.failure = next((line for line in lines if "error:" in line), lines[0])
            loading.warn_once(
                f"tvmops cannot patch {self.name}, and takes longer over each call: {self.failure}"
            )

    def _decide(self, operator: int, mode: modes.Mode, key: list[int]) -> table.Route:
        try:
            lowered, devices = self.lower(operator, key)
        except (Declined, InputError, TvmopsError) as why:  # the framework has its own errors
            return routing.passing_through(self.operators[operator], str(why))
        workload = lowered.groups[0][0].workload
        first, *others = devices
        caller = self._framework.caller(Call.of(workload, first.kind), lowered.has_operator)
        route = Router(first, caller, mode).route(lowered, self.may_accumulate)
        if unlike := [each for each in others if each != first]:
            shared, route = route, table.Route()
            route.add_gpu(first.index, shared)
            for each in others:
                own = (
                    Router(each, caller, mode).route(lowered, self.may_accumulate)
                    if each in unlike
                    else shared
                )
                route.add_gpu(each.index, own)
        return route


def _check(framework: Any, draft: Path) -> None:
    """In a worker, which it may crash."""
    hook: Hook = framework.hook
    asked = set()
    lower = hook.lower

    def listen(operator: int, key: list[int]) -> tuple[Lowered, Sequence[Device]]:
        lowered, devices = lower(operator, key)
        for workload, _, options, *_ in (each for group in lowered.groups for each in group):
            asked.add((str(workload), workload.called_with(options).scalars))
        return lowered, devices

    hook.lower = listen  # type: ignore[method-assign]
    hook._load(draft)
    hook._replace()
    table.set_patched(True)
    with modes.using(modes.FALLBACK):
        hook.exercise()
    counted = {outcome.subject for outcome, _ in counters.counted()}
    if (
        missed := {text for text, _ in hook.exercised - asked}
        | {text for text, _ in hook.exercised} - counted
    ):
        raise TvmopsError(f"it misreads this build's operators, as in '{min(missed)}'")
