"""conv2d, with a fused bias and activation."""

from typing import Any

from tvmops.errors import InputError
from tvmops.ops import options as read
from tvmops.ops.convolution import Convolution, ConvSizes, Slide
from tvmops.ops.operator import Example
from tvmops.ops.products import ProductOperator, epilogue_words
from tvmops.workload import Options, Shape, Workload, spell_shape

#: The options that have a value for each axis of the image, with their least and default one.
_PAIRS = {"stride": 1, "padding": 0, "dilation": 1}


class Conv2d(ProductOperator):
    name = "conv2d"
    required, optional = ("x", "weight"), ("bias",)
    options = ("bias", *_PAIRS, "groups", "layout", "activation")
    readers = {
        **dict.fromkeys(_PAIRS, read.read_pair),
        "groups": read.read_integer,
        "layout": str.upper,
        "activation": read.read_word,
        **dict.fromkeys(["bias", "channels_last"], read.read_switch),
    }
    follows_strides = 2

    def check(self, options: Options) -> None:
        super().check(options)
        read.check_layout(options)
        pairs(options)
        if read.whole_number("groups", options.get("groups", 1)) < 1:
            raise InputError(f"groups must be at least 1, not {options['groups']}")

    def workload(self, shapes: tuple[Shape, ...], dtype: str, options: Options) -> Workload:
        operands = f"x is {spell_shape(shapes[0])} and weight is {spell_shape(shapes[1])}"
        if len(shapes[0]) != 4 or len(shapes[1]) != 4:
            raise InputError(f"conv2d needs four axes in each operand, but {operands}")
        is_nhwc, groups = options.get("layout") == "NHWC", int(options.get("groups", 1))
        # NHWC is the same memory as channels-last.
        x, weight = ((s[0], s[3], s[1], s[2]) if is_nhwc else s for s in shapes[:2])
        if 0 in (*x[1:], *weight):
            raise InputError(f"only conv2d's batch may be empty, but {operands}")
        for count, what in [(x[1], "channels"), (weight[0], "filters")]:
            if count % groups:
                raise InputError(f"{count} {what} cannot be split into {groups} groups: {operands}")
        if x[1] != weight[1] * groups:
            have = f"{x[1] // groups} in each of {groups} groups" if groups > 1 else x[1]
            raise InputError(f"the filters take {weight[1]} channels, not {have}: {operands}")
        _require_room(x[2:], _slides(weight, options), operands)

        words = (
            *(
                (name, down if down == across else (down, across))
                for name, (down, across) in pairs(options).items()
                if (down, across) != (_PAIRS[name],) * 2
            ),
            *([("groups", groups)] if groups > 1 else []),
            *([("channels_last", True)] if is_nhwc or options.get("channels_last") else []),
            *epilogue_words(shapes, options, weight[0]),
        )
        return Workload(self.name, (x, weight), dtype, words)

    def result_shape(self, shapes: tuple[Shape, ...], options: Options) -> Shape:
        sizes = self.sizes(self.workload(shapes, "", options))
        channels, image = sizes.groups * sizes.filters, (sizes.y_height, sizes.y_width)
        is_nhwc = options["layout"] == "NHWC"
        return (sizes.samples, *image, channels) if is_nhwc else (sizes.samples, channels, *image)

    def definition(self, workload: Workload) -> Convolution:
        epilogue = workload.get("bias", False), workload.get("activation")
        slides = _slides(workload.shapes[1], dict(workload.options))
        return Convolution(workload.dtype, *epilogue, *slides, workload.get("channels_last", False))

    def sizes(self, workload: Workload) -> ConvSizes:
        (samples, _, *image), weight = workload.shapes
        stops = map(Slide.stops, _slides(weight, dict(workload.options)), image)
        groups = workload.get("groups", 1)
        return ConvSizes(samples, groups, weight[1], weight[0] // groups, *image, *stops)

    def runs(self, workload: Workload) -> Shape:
        sizes = self.sizes(workload)
        return sizes.channels, sizes.filters

    def example(self, workload: Workload) -> Example:
        from tvmops.ops.convolution_reference import example

        return example(self.definition(workload), self.sizes(workload))

    def keeps_channels_last(self, shapes: tuple[Shape, ...], options: Options) -> bool:
        return bool(options["layout"] == "NCHW")


def pairs(options: Options) -> dict[str, tuple[int, int]]:
    """The stride, padding and dilation, each down the image and across it."""
    return {name: _pair(name, options.get(name, least), least) for name, least in _PAIRS.items()}


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    values = value if isinstance(value, tuple | list) else (value, value)
    if len(values) != 2:
        raise InputError(f"{name} must be one number or two, not {value}")
    down, across = (read.whole_number(name, each) for each in values)
    if min(down, across) < least:
        raise InputError(f"{name} must be at least {least}, not {value}")
    return down, across


def _slides(weight: Shape, options: Options) -> tuple[Slide, Slide]:
    down, across = map(Slide, weight[2:], *pairs(options).values())
    return down, across


def _require_room(image: Shape, slides: tuple[Slide, Slide], operands: str) -> None:
    if min(map(Slide.stops, slides, image)) < 1:
        reach = spell_shape(tuple(slide.reach for slide in slides))
        padded = (size + 2 * slide.padding for size, slide in zip(image, slides, strict=True))
        room = spell_shape(tuple(padded))
        raise InputError(f"the kernel spans {reach}, but the padded image is {room}: {operands}")


CONV2D = Conv2d()
