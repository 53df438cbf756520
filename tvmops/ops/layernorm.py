"""layernorm along one axis."""

from tvmops.ops import options as read
from tvmops.ops.lines import collapse
from tvmops.ops.normalisation import Normalisation
from tvmops.workload import Options, Shape, Workload


class LayerNorm(Normalisation):
    name = "layernorm"
    options = ("gamma", "beta", "axis", "eps")
    readers = {
        "axis": read.read_integer,
        "eps": read.read_number,
        **dict.fromkeys(["gamma", "beta", "channels_last", "backward"], read.read_switch),
    }
    per_channel = False

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        shape, axis = collapse(shapes[0], options)
        absent = self.absent_parameters(shapes, options, shapes[0][options.get("axis", -1)])
        words = (*axis, *absent, *read.switches(options, "backward"))
        return Workload(self.name, (shape,), dtype, words)


LAYERNORM = LayerNorm()
