"""The three passes of a convolution with one filter for each channel, on vectors of channels."""

from dataclasses import dataclass
from typing import Any

from tvmops.device import VECTOR_UNITS, Device
from tvmops.ir.convolution import Convolution, ConvolutionPass, WeightGradient
from tvmops.ir.tensor import TensorSpec
from tvmops.schedules.family import Family
from tvmops.schedules.implicit_gemm import ImplicitGemm

_MOST_UNROLLED = 256  # taps, and phases


@dataclass(frozen=True)
class Config:
    rows: int  # of windows in a band, whose pixels are packed together


class CpuDepthwise(Family[ConvolutionPass, ConvolutionPass, Config]):
    name = "cpu.depthwise"
    revision = 2
    problem_types = (ConvolutionPass,)
    kind = "cpu"
    config_type = Config
    choices = {"rows": (4, 8, 16, 32)}

    def variant(self, problem: ConvolutionPass, device: Device) -> ConvolutionPass | None:
        is_compact = max(problem.taps, ImplicitGemm.of(problem).phases) <= _MOST_UNROLLED
        return problem.unsized if problem.is_depthwise and is_compact else None

    def default(self, problem: ConvolutionPass, device: Device) -> Config:
        return Config(rows=16)

    def workspaces(
        self, config: Config, variant: ConvolutionPass, problem: ConvolutionPass
    ) -> tuple[TensorSpec, ...]:
        return partial_sums(problem)

    def prim_func(self, config: Config, variant: ConvolutionPass, device: Device) -> Any:
        from tvmops.schedules.cpu.gemm.depthwise_kernel import depthwise

        return depthwise(config, variant, VECTOR_UNITS[device.arch])


@dataclass(frozen=True)
class DirectConfig:
    pixels: int  # of a row of the result, that are computed at once


class CpuDirectDepthwise(Family[Convolution, Convolution, DirectConfig]):
    """The forward pass of channels-last images, which need no packing."""

    name = "cpu.direct_depthwise"
    revision = 1
    problem_types = (Convolution,)
    kind = "cpu"
    config_type = DirectConfig
    choices = {"pixels": (3, 4, 5, 6, 8, 12)}

    def variant(self, problem: Convolution, device: Device) -> Convolution | None:
        unit = VECTOR_UNITS[device.arch]
        fills_vectors = problem.channels_last and problem.sizes.groups >= unit.lanes
        is_taken = problem.is_depthwise and problem.across.taps + 5 <= unit.registers
        return problem.unsized if is_taken and fills_vectors else None

    def fits(self, config: DirectConfig, variant: Convolution, device: Device) -> bool:
        return config.pixels + variant.across.taps < VECTOR_UNITS[device.arch].registers

    def default(self, problem: Convolution, device: Device) -> DirectConfig:
        config = DirectConfig(pixels=6)
        is_wide = problem.sizes.y_width >= 6 + problem.across.reach
        return config if is_wide and self.fits(config, problem, device) else DirectConfig(pixels=4)

    def prim_func(self, config: DirectConfig, variant: Convolution, device: Device) -> Any:
        from tvmops.schedules.cpu.gemm.direct_depthwise_kernel import direct_depthwise

        return direct_depthwise(config, variant, VECTOR_UNITS[device.arch].lanes)


def partial_sums(conv: ConvolutionPass) -> tuple[TensorSpec, ...]:
    """Each sample's part of a weight's gradient, so that their order is fixed."""
    shape = conv.sizes.samples, conv.sizes.groups, conv.taps
    return (TensorSpec("partials", shape, "float32"),) if isinstance(conv, WeightGradient) else ()
