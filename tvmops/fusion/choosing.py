"""Whether the logs show that a kernel beats the code that would run without it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tvmops.device import Device
from tvmops.ir.convolution import Convolution
from tvmops.ir.problem import UNFUSED
from tvmops.ops.operator import Workload
from tvmops.runtime import modes
from tvmops.runtime.policy import Caller, Choice, with_config_of
from tvmops.runtime.routing import KernelCall, Router


@dataclass(frozen=True)
class Target:
    """Where a graph runs, and what its framework does with the rest of it."""

    device: Device
    caller: Callable[[Workload], Caller]
    #: That fuses element-wise nodes and reductions, and picks layouts. Its name is in records.
    compiler: str = ""

    def router(self, workload: Workload, mode: modes.Mode) -> Router:
        caller = self.caller(workload)
        # The host's share of a call is much the same on both sides, or a graph's replay hides it.
        return Router(self.device, replace(caller, capturing=caller.has_graphs), mode)

    def decide(self, call: KernelCall, mode: modes.Mode) -> tuple[KernelCall, Choice]:
        """The call in the precision that was chosen, and its kernel."""
        router = self.router(call.workload, mode)
        if self.compiler and faces_compiler(call.workload):
            call = call._replace(opponent=self.compiler)
        decided, choice = router.decide(call)
        is_settled = choice.candidate or choice.speedup or call.workload.problem.is_memory_bound
        return (not is_settled and _by_its_core(call, router)) or (decided, choice)


def faces_compiler(workload: Workload) -> bool:
    """A compiler leaves plain GEMMs and convolutions to the framework's own kernels."""
    return workload.is_fused or workload.problem.is_memory_bound


def _by_its_core(call: KernelCall, router: Router) -> tuple[KernelCall, Choice] | None:
    """An epilogue, or a convolution's bias, would cost the framework a pass of its own."""
    core = replace(call.workload, fusion=UNFUSED)
    if isinstance(core.problem, Convolution):
        core = core.with_options(bias=False)
    if core == call.workload:
        return None
    bare, choice = router.decide(call._replace(workload=core, variant=None, opponent=""))
    decided = call.in_precision_of(bare.workload)
    kernel = choice.candidate and choice.candidate.adapted(decided.problem)
    return (decided, with_config_of(bare.workload, choice, kernel)) if kernel else None
