"""What the fast families of softmax, the normalisations and sum share. Nothing here imports TVM.

Their kernels cut an array into tiles. A tile holds whole lines, and reads them once; or else it
holds parts of lines, whose states meet in a workspace before a second pass writes the result.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from tvmops.ops import OPERATORS
from tvmops.ops.formula import Formula
from tvmops.ops.lines import Geometry, LineOperator, Lines
from tvmops.ops.operator import Operand
from tvmops.schedules.family import Config, Family, Variant
from tvmops.workload import Workload

_WORKSPACE_SHARE, _SMALL_WORKSPACE = 0.05, 1 << 20  # of the input, and in bytes


class Tiling(Protocol):
    @property
    def is_split(self) -> bool: ...

    def parts(self, length: Any) -> Any:
        """The tiles along one line."""

    def merged(self, pool: Any) -> Any:
        """The lines of a pool that one tile reduces together."""


@dataclass(frozen=True)
class Scratch:
    """The sections of a kernel's one workspace. The sizes may be symbolic."""

    formula: Formula
    geometry: Geometry
    tiling: Tiling
    crossed_tiling: Tiling  # for gamma's and beta's gradients, when they run along the lines

    @property
    def states_per_group(self) -> Any:
        pool = self.geometry.pool
        return pool // self.tiling.merged(pool) * self.tiling.parts(self.geometry.length)

    @property
    def sums_per_parameter(self) -> Any:
        geometry, tiling = self.by_parameter
        return geometry.outer * tiling.parts(geometry.length)

    @property
    def by_parameter(self) -> tuple[Geometry, Tiling]:
        """The geometry in which each line has one parameter."""
        if self.formula.per_channel:
            return self.geometry, self.tiling
        return self.geometry.crossed(), self.crossed_tiling

    def sizes(self) -> dict[str, Any]:
        formula, groups, sizes = self.formula, self.geometry.outer * self.geometry.groups, {}
        if self.tiling.is_split:
            sizes["states"] = formula.state_size * groups * self.states_per_group
            sizes["summaries"] = formula.summary_size * groups
        if count := len(formula.parameter_gradients):
            sizes["sums"] = count * self.by_parameter[0].width * self.sums_per_parameter
        return sizes


class LineFamily(Family[Variant, Config], Generic[Variant, Config]):
    operators = [name for name, each in OPERATORS.items() if isinstance(each, LineOperator)]

    def takes(self, workload: Workload) -> bool:
        return _operator_of(workload).geometry(workload) is not None

    @abstractmethod
    def tilings(self, config: Config, variant: Variant) -> tuple[Tiling, Tiling]:
        """Of the lines, and across them."""

    def workspaces(
        self, config: Config, variant: Variant, workload: Workload
    ) -> tuple[Operand, ...]:
        lines = lines_of(workload)
        sizes = Scratch(lines.formula, lines.geometry, *self.tilings(config, variant)).sizes()
        return (Operand("scratch", (sum(sizes.values()),), "float32"),) if sizes else ()

    def suits(self, config: Config, variant: Variant, workload: Workload) -> bool:
        size = OPERATORS[workload.operator].inputs(workload)[0].nbytes
        scratch = sum(each.nbytes for each in self.workspaces(config, variant, workload))
        return scratch < max(_WORKSPACE_SHARE * size, _SMALL_WORKSPACE)


def lines_of(workload: Workload) -> Lines:
    return _operator_of(workload).lines(workload)


def _operator_of(workload: Workload) -> LineOperator:
    operator = OPERATORS[workload.operator]
    assert isinstance(operator, LineOperator)
    return operator
