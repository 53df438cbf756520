"""ATen's operators as kernel calls. Each function has the parameters of its operator.

An array's position is that of its argument. The results follow the last.
"""

from collections.abc import Callable

from tvmops.frontends.torch.lowering import attention, contractions, cuda_attention, reductions
from tvmops.runtime.routing import Lowered

#: By their names and overloads. The `out` forms of the others call their plain ones.
OPERATORS: dict[str, Callable[..., Lowered]] = (
    contractions.OPERATORS | reductions.OPERATORS | attention.OPERATORS | cuda_attention.OPERATORS
)
