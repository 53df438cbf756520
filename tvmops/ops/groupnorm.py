"""groupnorm, with a fused activation. Each channel of each sample is a line."""

import math

from tvmops.errors import InputError
from tvmops.ops import options as read
from tvmops.ops.activations import check_activation
from tvmops.ops.lines import Geometry
from tvmops.ops.normalisation import Normalisation
from tvmops.workload import Options, Shape, Workload, spell_shape


class GroupNorm(Normalisation):
    name = "groupnorm"
    options = ("num_groups", "gamma", "beta", "eps", "layout", "activation")
    readers = {
        "num_groups": read.read_integer,
        "eps": read.read_number,
        "layout": str.upper,
        "activation": read.read_word,
        **dict.fromkeys(["gamma", "beta", "channels_last", "backward"], read.read_switch),
    }
    per_channel = True

    def check(self, options: Options) -> None:
        super().check(options)
        check_activation(options.get("activation"))
        read.check_layout(options)
        if "num_groups" not in options:
            raise InputError("groupnorm needs num_groups, as in num_groups=32")

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        shape, layout = shapes[0], options.get("layout", "NCHW")
        if len(shape) < 2:
            raise InputError(f"groupnorm needs samples and channels, but x is {spell_shape(shape)}")
        if layout == "NHWC":  # the same memory as channels-last
            shape = shape[0], shape[-1], *shape[1:-1]
        groups, channels = read.whole_number("num_groups", options["num_groups"]), shape[1]
        if groups < 1 or channels % groups:
            raise InputError(f"{channels} channels cannot be split into {groups} groups")

        activation = options.get("activation")
        channels_last = layout == "NHWC" or options.get("channels_last")
        words = (
            ("num_groups", groups),
            *self.absent_parameters(shapes, options, channels),
            *([("channels_last", True)] if channels_last and len(shape) > 2 else []),
            *([("activation", activation)] if activation else []),
            *read.switches(options, "backward"),
        )
        return Workload(self.name, (shape,), dtype, words)

    def geometry(self, workload: Workload) -> Geometry:
        ((samples, channels, *image),), groups = workload.shapes, workload.get("num_groups")
        rows = not workload.get("channels_last")
        return Geometry(samples, groups, channels // groups, math.prod(image), rows)

    def keeps_channels_last(self, shapes: tuple[Shape, ...], options: Options) -> bool:
        return bool(options["layout"] == "NCHW")


GROUPNORM = GroupNorm()
