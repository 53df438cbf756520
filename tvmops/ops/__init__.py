"""The operators, by name."""

from tvmops.ops.dot import DOT
from tvmops.ops.operator import Operator

OPERATORS: dict[str, Operator] = {operator.name: operator for operator in [DOT]}
