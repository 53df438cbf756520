"""Whole models: plain, under `tvmops.patch`, and compiled. They have random weights."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tvmops.device import Device
from tvmops.frontends.call import Array

Compiler = Callable[[Any], Any]


@dataclass(frozen=True)
class Program:
    run: Callable[[], Array]
    #: The same in float32 or wider, to tell our rounding from the framework's.
    run_exactly: Callable[[], Array]
    #: From a compiler of networks, the same as `run` with the compiled network.
    compiled: Callable[[Compiler], Callable[[], Array]]


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable[[], Program]
    package: str = ""  # that it needs, besides its framework

    @property
    def is_installed(self) -> bool:
        return not self.package or bool(importlib.util.find_spec(self.package))


def of(framework: str, device: Device) -> Iterator[Model]:
    if framework != "numpy":
        yield from _module(framework).models(device)


def compilers(framework: str, device: Device) -> dict[str, Compiler]:
    """Ours, whose names are in `results.FUSED`, and the framework's own."""
    found: dict[str, Compiler] = _module(framework).compilers(device)
    return found


def _module(framework: str) -> Any:
    return importlib.import_module(f"{__name__}.{framework}_models")
