"""A product's fused activation, on a GPU."""

from typing import Any

from tvmops.ops.products import Product
from tvmops.schedules import series
from tvmops.schedules.cuda.lanes import ScalarMath
from tvmops.schedules.script import variable


class _QuickMath(ScalarMath):
    """Good enough for half precision. The tensor cores idle while an activation is computed."""

    def erf(self, x: Any) -> Any:
        return series.erf(self, x)


def activate(product: Product[Any], z: Any) -> Any:
    m = ScalarMath() if product.dtype == "float32" else _QuickMath(is_exact=False)
    return product.activate(m, variable(z))
