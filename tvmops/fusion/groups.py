"""The nodes that one kernel computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvmops.ir.expression import Expression
from tvmops.ir.graph import Node, Value
from tvmops.ir.problem import UNFUSED, Fusion
from tvmops.runtime.routing import KernelCall


@dataclass(eq=False, kw_only=True)
class Core(Node):
    """An operator that has kernels. Its calls know the inputs by their positions."""

    #: By whether the images are channels-last. The first is the operator as the graph has it.
    calls: Mapping[bool, KernelCall]
    #: Backward calls, by the epilogue that each allows for. They name arrays as the others do.
    gradients: Mapping[Expression, KernelCall] = field(default_factory=dict)
    parts: Sequence[Node] = ()  # the graph's, if it spells the operator out and lacks this node
    constants: int = 0  # its last inputs, for which no backward kernel has a result

    @property
    def nodes(self) -> Sequence[Node]:
        return self.parts or [self]


@dataclass(frozen=True, eq=False)
class Group:
    nodes: Sequence[Node]  # in the graph's order
    core: Core | None  # None if all are element-wise
    call: KernelCall  # whose arrays are the inputs, then the outputs
    inputs: Sequence[Value]  # the core's, then the fusion's
    outputs: Sequence[Value]
    channels_last: bool
    #: The positions of the inputs that the kernel reads channels-last.
    images: frozenset[int]
    #: Nodes whose work the kernel repeats. They stay in the graph if anything else needs them.
    inlined: frozenset[Node]
    gradient: KernelCall | None = None  # if the graph needs one

    @property
    def anchor(self) -> Node:
        """The node round which it was found."""
        return self.core.nodes[-1] if self.core else self.nodes[0]


def with_fusion(call: KernelCall, fusion: Fusion, core_inputs: int) -> KernelCall:
    """The fusion's inputs follow the core's among the arrays, and then come the results."""
    workload = replace(call.workload, fusion=fusion)
    own = {name: position for name, position in call.arrays.items() if position < core_inputs}
    results = workload.problem.outputs[: 1 + fusion.returns_prologue]
    names = [each.name for each in fusion.inputs] + [each.name for each in results]
    others = {name: position for position, name in enumerate(names, core_inputs)}
    if fusion == UNFUSED:
        return call._replace(arrays=own | others)
    variant = call.variant and workload.around(call.variant)
    return call._replace(workload=workload, arrays=own | others, variant=variant, opponent="")
