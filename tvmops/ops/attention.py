"""attention, on arrays of (batch, heads, length, width)."""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from tvmops.errors import InputError
from tvmops.ir.attention import Attention, AttentionSizes, Mask, View
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import ITEM_BYTES, Shape, dense_strides_like, spell_shape
from tvmops.ops.operator import Operator, Shapes, Workload
from tvmops.ops.options import Options, Sizes, finite_number

_WIDEST = 4096  # of a head, whose accumulators a generic kernel keeps on the stack
_MOST_KEYS = 1 << 24  # kernels compare their numbers in float32
_VECTOR_BYTES = 16


class AttentionOptions(Options, frozen=True):
    mask: bool = False
    mask_shape: Sizes = None  # by default one for each query and key
    mask_dtype: str = "bool"
    causal: bool = False
    scale: float | None = None
    backward: bool = False

    def __post_init__(self) -> None:
        if self.scale is not None:
            finite_number("scale", self.scale)
        if not self.mask and (self.mask_shape or self.mask_dtype != "bool"):
            raise InputError("mask_shape and mask_dtype need the word mask")


class AttentionOperator(Operator):
    name = "attention"
    required = ("q", "k", "v")
    optional = constants = ("mask",)
    options_type = AttentionOptions
    problem_type = Attention
    follows_strides = 4
    takes_views = True

    def canonical(self, shapes: Shapes, options: AttentionOptions) -> tuple[Shapes, Options]:
        q, k, _, *mask = shapes
        _check_operands(shapes)
        simplest = AttentionOptions(causal=bool(options.causal), backward=options.backward)
        if not options.mask:
            return shapes, simplest
        scores = (*q[:3], k[2])
        given = mask[0] if mask else options.mask_shape or scores[2:]
        shape = (1,) * (4 - len(given)) + given
        axes = zip(shape, scores, strict=False)
        if len(shape) > 4 or any(own not in (1, size) for own, size in axes):
            sizes = f"{spell_shape(given)}, and the scores are {spell_shape(scores)}"
            raise InputError(f"mask must broadcast to the scores, but it is {sizes}")
        own = None if shape == (1, 1, *scores[2:]) else shape
        return shapes[:3], replace(
            simplest, mask=True, mask_shape=own, mask_dtype=options.mask_dtype
        )

    def workload(
        self, shapes: Shapes, dtype: str, options: AttentionOptions | None = None
    ) -> Workload:
        if options and options.mask_dtype not in ("bool", "float32", *dtype.split("+")):
            raise InputError(
                f"mask_dtype must be bool, float32 or the dtype of q, not {options.mask_dtype}"
            )
        return super().workload(shapes, dtype, options)

    def result_shape(self, shapes: Shapes, options: AttentionOptions) -> Shape:
        return *shapes[0][:3], shapes[2][3]

    def named_shapes(self, shapes: Shapes, options: AttentionOptions) -> dict[str, Shape]:
        mask = options.mask_shape or (1, 1, shapes[0][2], shapes[1][2])
        return super().named_shapes(shapes, options) | ({"mask": mask} if options.mask else {})

    def scalars(self, options: AttentionOptions) -> tuple[float, ...]:
        return () if options.scale is None else (float(options.scale),)

    def with_dtypes(self, options: AttentionOptions, dtypes: Mapping[str, str]) -> AttentionOptions:
        if "float" not in dtypes["q"]:
            raise TypeError(f"q must have a floating dtype, not {dtypes['q']}")
        dtype = dtypes.get("mask", "bool")
        if dtype not in ("bool", "float32", dtypes["q"]):
            raise TypeError(f"mask must be bool, float32 or of q's dtype, not {dtype}")
        return replace(options, mask_dtype=dtype)

    def own_dtypes(self, options: AttentionOptions) -> dict[str, str]:
        return {"mask": options.mask_dtype} if options.mask else {}

    def lower(self, shapes: Shapes, dtype: str, options: AttentionOptions) -> Attention | None:
        (batch, heads, queries, width), (_, key_heads, keys, _), (*_, value_width) = shapes
        if max(width, value_width) > _WIDEST or max(queries, keys) > _MOST_KEYS:
            return None
        mask, views = None, {}
        if shape := self.named_shapes(shapes, options).get("mask"):
            is_boolean = options.mask_dtype == "bool"
            follows = shape[2] > 1, shape[3] > 1
            mask = Mask("boolean" if is_boolean else "additive", options.mask_dtype, *follows)
            views["mask"] = View.of("mask", shape)
        return Attention(
            AttentionSizes(batch, heads, key_heads, queries, keys),
            width,
            value_width,
            mask=mask,
            causal=options.causal,
            backward=options.backward,
            dtype=dtype,
            scalars=(width**-0.5,),
        ).with_views(**views)

    def viewed(self, shapes: Shapes, strides: Sequence[Shape], dtype: str) -> Shapes | None:
        """An expanded mask counts with the elements that it has."""
        if not all(map(has_aligned_rows, shapes[:3], strides, [dtype] * 3)):
            return None
        if not shapes[3:]:
            return shapes
        axes = zip(shapes[3], strides[3], strict=True)
        mask = tuple(size if stride else min(size, 1) for size, stride in axes)
        has_gaps = math.prod(mask[-1:]) > 1 and strides[3][-1] != 1
        return None if has_gaps else (*shapes[:3], mask)

    def on_views(self, workload: Workload, strides: Sequence[Shape]) -> Problem:
        """The result and each gradient are dense, with their axes in the order of an operand's."""
        problem = workload.problem
        assert isinstance(problem, Attention)
        shapes = self.named_shapes(workload.shapes, workload.options)
        own = dict(zip(shapes, strides, strict=True))
        views = {name: View.of(name, shapes[name], each) for name, each in own.items()}
        for name, model in {"y": "q", "dy": "q", "dq": "q", "dk": "k", "dv": "v"}.items():
            shape = problem.shape(name)
            views[name] = View.of(name, shape, dense_strides_like(shape, own[model]))
        return problem.with_views(**views)


def has_aligned_rows(shape: Shape, strides: Shape, dtype: str) -> bool:
    """Whether they are contiguous, and as aligned as those of a contiguous array would be."""
    unit = math.gcd(shape[3], _VECTOR_BYTES // ITEM_BYTES.get(dtype, 1))
    outer = (stride for size, stride in zip(shape[:3], strides, strict=False) if size > 1)
    return (strides[3] == 1 or shape[3] == 1) and all(each % unit == 0 for each in outer)


def _check_operands(shapes: Shapes) -> None:
    q, k, v, *_ = shapes
    if any(len(each) != 4 for each in (q, k, v)):
        cause = "arrays of (batch, heads, length, width)"
    elif q[0] != k[0] or k[:3] != v[:3]:
        cause = "one batch, and as many heads and rows in v as in k"
    elif q[3] != k[3] or not q[3]:
        cause = "one width above zero for q and k"
    elif q[1] % k[1] if k[1] else q[1]:
        cause = "q's heads to be a multiple of k's"
    else:
        return
    operands = f"q is {spell_shape(q)}, k is {spell_shape(k)} and v is {spell_shape(v)}"
    raise InputError(f"attention needs {cause}, but {operands}")


ATTENTION = AttentionOperator()
