"""Reductions on a GPU. A block holds its tile in registers."""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from tvmops.device import Device
from tvmops.ir.expression import names_in
from tvmops.ir.reduction import Geometry, Reduction
from tvmops.ir.tensor import ITEM_BYTES
from tvmops.schedules.cuda.reduce.tiling import (
    BLOCK_MERGE,
    Access,
    Tiling,
    vectors_by,
    vectors_per_step,
)
from tvmops.schedules.reduction import ReductionFamily, has_readable_inputs, varies_by

_WORKING_REGISTERS = 28
_MOST_CLUSTER_THREADS = 4096  # a cluster of twice as many never finishes under racecheck
_OVERHANG = 1 << 22  # no tile's offsets reach further past the array


@dataclass(frozen=True)
class Variant:
    problem: Reduction
    index: str
    pool: int
    access: Access
    crossed_access: Access | None
    capacity: int = 0  # for whole rows: the most vectors along one


@dataclass(frozen=True)
class WholeConfig:
    threads: int
    across: int
    cluster: int  # blocks that share the rows
    narrowing: int  # of vectors across columns; narrow ones leave a thread fewer rows to reduce
    lean: int  # whether a thread gets few registers besides those of its vectors


@dataclass(frozen=True)
class SplitConfig:
    threads: int
    across: int
    depth: int
    merging: int = BLOCK_MERGE  # threads for each row; many rows of few parts want fewer


class _CudaReduction(ReductionFamily[Variant, Any]):
    revision = 1
    kind = "cuda"
    pipeline = "tirx"

    @abstractmethod
    def tiling(self, config: Any, variant: Variant) -> Tiling: ...

    def tilings(self, config: Any, variant: Variant) -> tuple[Tiling, Tiling]:
        crossed = Tiling(variant.crossed_access or variant.access, 256, 8, 4, is_split=True)
        return self.tiling(config, variant), crossed

    def variant(self, problem: Reduction, device: Device) -> Variant | None:
        if not has_readable_inputs(problem):
            return None
        formula, geometry, dtype = problem.formula, problem.geometry, problem.dtype
        needs_crossing = formula.parameter_gradients and not formula.per_channel
        crossed = Access.of(geometry.crossed(), dtype) if needs_crossing else None
        # The statistics of rows of one element have twice as many numbers as the array.
        index = "int32" if 2 * math.prod(geometry.shape) + _OVERHANG < 2**31 else "int64"
        return Variant(problem.unsized, index, geometry.pool, Access.of(geometry, dtype), crossed)

    def covers(self, built: Variant, wanted: Variant) -> bool:
        """Every step is masked, so a binary takes shorter rows too."""
        is_alike = replace(wanted, capacity=built.capacity) == built
        return is_alike and wanted.capacity <= built.capacity

    def default(self, problem: Reduction, device: Device) -> Any:
        variant, geometry = self.variant(problem, device), problem.geometry
        assert variant

        def awkwardness(config: Any) -> float:
            return _awkwardness(_describe(self.tiling(config, variant), variant, geometry, device))

        ranked = sorted(_fitting(self, variant, device), key=awkwardness)
        return next((each for each in ranked if self.suits(each, variant, problem)), ranked[0])

    def features(
        self, config: Any, variant: Variant, problem: Reduction, device: Device
    ) -> dict[str, float]:
        return _describe(self.tiling(config, variant), variant, problem.geometry, device)

    def works_in_place(self, config: Any, variant: Variant) -> bool:
        """A thread uses only the elements that it stores; what a clamped load reads is ignored.

        So a non-coherent load cannot be stale either. Split rows are written by a later kernel.
        """
        return variant.problem.works_in_place

    def alignment(self, problem: Reduction, variant: Variant) -> int:
        return 16

    def prim_func(self, config: Any, variant: Variant, device: Device) -> Any:
        from tvmops.schedules.cuda.reduce.kernel import reduction_kernel

        return reduction_kernel(variant, self.tilings(config, variant), device.capability)


class CudaWholeRows(_CudaReduction):
    """One kernel, in which a block or a cluster reads its rows once."""

    name = "cuda.whole_lines"
    config_type = WholeConfig
    choices = {
        "threads": (128, 256, 512, 1024),
        "across": (1, 2, 4, 8, 16, 32, 64),
        "cluster": (1, 2, 4, 8),
        "narrowing": (1, 2, 4),
        "lean": (0, 1),
    }

    def variant(self, problem: Reduction, device: Device) -> Variant | None:
        if not (variant := super().variant(problem, device)):
            return None
        sized = replace(variant, capacity=_capacity(problem.geometry, variant.access))
        return sized if _fitting(self, sized, device) else None

    def tiling(self, config: WholeConfig, variant: Variant) -> Tiling:
        problem, access = variant.problem, variant.access
        depth = math.ceil(variant.capacity / (config.threads // config.across * config.cluster))
        # Two steps of gamma and beta are held at a time, and ragged rows fetch them in pairs.
        each = ITEM_BYTES[problem.parameter_dtype or problem.dtype] // ITEM_BYTES[problem.dtype]
        by_position = each * len(problem.formula.parameters) + vectors_by("position", problem)
        vectors = depth * vectors_per_step(problem) + (2 + access.is_ragged) * by_position
        return Tiling(
            Access(
                access.is_contiguous, max(1, access.vector // config.narrowing), access.is_ragged
            ),
            config.threads,
            config.across,
            depth,
            is_split=False,
            cluster=config.cluster,
            registers=_WORKING_REGISTERS + 4 * vectors if config.lean else None,
        )

    def fits(self, config: WholeConfig, variant: Variant, device: Device) -> bool:
        access = variant.access
        # A cluster's barrier is armed for one exchange.
        has_clusters = device.capability >= 90 and variant.problem.formula.passes == 1
        if (
            (config.cluster > 1 and not has_clusters)
            or config.threads * config.cluster > _MOST_CLUSTER_THREADS
            or config.narrowing > (1 if access.is_contiguous else access.vector)
            or (config.lean and not _can_be_lean(variant.problem))
        ):
            return False
        tiling = self.tiling(config, variant)
        # Only the narrowest groups may be mostly idle, for rows that are shorter still.
        is_narrowest = (config.threads, config.cluster) == (128, 1) and config.across >= 32
        is_busy = tiling.along * config.cluster < 2 * variant.capacity
        return (is_busy or is_narrowest) and tiling.is_possible(variant.problem, variant.pool)


class CudaSplitRows(_CudaReduction):
    """Three kernels: reduce each part, merge the parts' states, and read again to write."""

    name = "cuda.split_lines"
    config_type = SplitConfig
    choices = {
        "threads": (128, 256, 512),
        "across": (1, 4, 8, 16, 32),
        "depth": (2, 4, 8, 16),
        "merging": (BLOCK_MERGE, 32, 8),
    }

    def tiling(self, config: SplitConfig, variant: Variant) -> Tiling:
        return Tiling(
            variant.access,
            config.threads,
            config.across,
            config.depth,
            is_split=True,
            merging=config.merging,
        )

    def fits(self, config: SplitConfig, variant: Variant, device: Device) -> bool:
        if config.merging != BLOCK_MERGE and variant.problem.formula.output:
            return False  # beside two passes over the array, the merge hardly shows
        # Many rows to a block would only shorten their runs of memory.
        is_sensible = config.across <= 8 or not variant.access.is_contiguous
        return is_sensible and self.tiling(config, variant).is_possible(
            variant.problem, variant.pool
        )


@functools.lru_cache(maxsize=256)
def _fitting(family: _CudaReduction, variant: Variant, device: Device) -> list[Any]:
    return [config for config in family.configs if family.fits(config, variant, device)]


def _can_be_lean(problem: Reduction) -> bool:
    """Lean threads load what varies by position only in the last pass."""
    formula, fusion = problem.formula, problem.fusion
    names = (*names_in(fusion.prologue), *formula.fused_in_term)
    early = (each for each in fusion.inputs if each.name in names)
    if any(varies_by(each, problem.geometry) == "position" for each in early):
        return False
    return problem.geometry.is_contiguous and not (formula.per_channel or formula.reads_statistics)


def _capacity(geometry: Geometry, access: Access) -> int:
    """Rounded up to three significant bits, so that neighbouring lengths share their kernels."""
    vectors = max(1, geometry.length // access.vector if access.is_contiguous else geometry.length)
    unit = 1 << max(0, vectors.bit_length() - 3)
    return math.ceil(vectors / unit) * unit


def _describe(
    tiling: Tiling, variant: Variant, geometry: Geometry, device: Device
) -> dict[str, float]:
    vector_bytes = tiling.access.vector * ITEM_BYTES[variant.problem.dtype]
    blocks = max(1, tiling.blocks(geometry))
    held = blocks * tiling.threads * tiling.depth * tiling.access.vector
    # A thread of the merge can load a few states in the time of one.
    useful_mergers = min(BLOCK_MERGE, max(8, tiling.parts(geometry.length) / 2))
    has_choice = tiling.is_split and not variant.problem.formula.output
    return {
        "block_threads": tiling.threads,
        "blocks_together": tiling.cluster,
        "bytes_held": tiling.depth * vectors_per_step(variant.problem) * vector_bytes,
        "rows_held": tiling.reduction_group(tiling.merged(geometry.pool))[1],
        "run_bytes": vector_bytes * (tiling.along if geometry.is_contiguous else tiling.across),
        "waves": blocks / device.multiprocessors,
        "useful_share": max(1, math.prod(geometry.shape)) / held,
        "copies_held": 1 if tiling.registers else 2,
        "merge_share": tiling.merging / useful_mergers if has_choice else 1,
    }


def _awkwardness(features: dict[str, float]) -> float:
    """How far a tiling is from those that did well on an H100, in weighted factors of two."""
    log = {name: math.log2(value) for name, value in features.items()}
    return (
        0.6 * abs(log["bytes_held"] - 6.4)
        + 0.3 * abs(log["block_threads"] - 7.8)
        + 0.4 * log["blocks_together"]
        + 0.3 * log["rows_held"]
        + 0.5 * log["copies_held"]
        + 0.5 * max(0, 6.5 - log["run_bytes"])
        + 0.6 * max(0, -log["waves"])
        + 0.05 * abs(log["merge_share"])
        - 2.0 * log["useful_share"]
    )
