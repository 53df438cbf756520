"""A fusion's calls, which the native table serves as it does an operator's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tvmops import frontends
from tvmops.errors import TvmopsError
from tvmops.fusion.choosing import Target
from tvmops.runtime import modes, table
from tvmops.runtime.policy import Choice
from tvmops.runtime.routing import KernelCall


class Routed(ABC):
    def __init__(self, mode: modes.Mode) -> None:
        hook = frontends.load("torch").hook
        assert hook
        assert hook.functions
        self._functions, self._mode = hook.functions, mode

    @property
    def mode(self) -> modes.Mode:
        """That in which the graph was compiled, unless kernels are turned off."""
        return modes.FALLBACK if modes.current() is modes.FALLBACK else self._mode

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        owner: Any = self  # the table knows it by its address, as it does an operator
        arrays, options = tuple(tensors), tuple(sizes)
        results = self._functions.find(owner, arrays, options)
        if results is None:
            route = self._route(tensors, sizes)
            self._functions.insert(owner, arrays, options, route.handle)
            results = self._functions.run(route.handle, arrays)
        return results

    @abstractmethod
    def _route(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> table.Route: ...

    def _add_call(
        self, route: table.Route, target: Target, call: KernelCall, choice: Choice
    ) -> None:
        router = target.router(call.workload, self.mode)
        if choice.candidate:
            try:
                route.add_step(*router.step(call, choice))
            except TvmopsError as error:
                if self.mode.name == "tuned":
                    raise
                choice = Choice(None, str(error))
        if not choice.candidate:
            route.add_fallback(router.counter(str(call.workload), choice, call))
