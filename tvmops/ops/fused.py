"""An operator with a prologue or an epilogue. Its calls have the fusion's inputs last."""

import functools
from collections.abc import Iterable
from typing import Any

from tvmops.errors import InputError
from tvmops.ir.attention import Attention
from tvmops.ir.elementwise import Elementwise
from tvmops.ir.expression import names_in, substitute, written_out
from tvmops.ir.gemm import Contraction
from tvmops.ir.problem import UNFUSED, Fusion, Input, Problem
from tvmops.ir.tensor import Shape
from tvmops.ops import broadcasting
from tvmops.ops.operator import Operator, Shapes, Workload
from tvmops.ops.options import Options

MOST_INPUTS = 6
_MOST_LEAVES = 256  # beyond which a generic kernel takes long to compile


class FusedOperator(Operator):
    def __init__(self, core: Operator, fusion: Fusion) -> None:
        """Which axes the fusion's inputs follow is ignored: each call's shapes say that."""
        _check(core, fusion)
        self.core, self.fusion = core, fusion
        self.name, self.required, self.optional = core.name, core.required, core.optional
        self.options_type, self.problem_type = core.options_type, core.problem_type
        self.follows_strides = core.follows_strides

    def core_part(self, by_array: tuple[Any, ...]) -> tuple[Any, ...]:
        return by_array[: len(by_array) - len(self.fusion.inputs)]

    def given(self, options: Options) -> tuple[str, ...]:
        return *self.core.given(options), *(each.name for each in self.fusion.inputs)

    def canonical(self, shapes: Shapes, options: Any) -> tuple[Shapes, Options]:
        own = self.core_part(shapes)
        if self.problem_type is not Elementwise:
            return self.core.canonical(own, options)
        # Its axes may merge only where the inputs' do.
        merged, canonical = self.core.canonical(shapes, options)
        return merged[: len(own)], canonical

    def workload(self, shapes: Shapes, dtype: str, options: Any = None) -> Workload:
        options, own = options or self.options_type(), self.core_part(shapes)
        self.core.canonical(own, options)  # its errors come before those of the inputs
        domain, named = (
            self.core.domain(own, options),
            zip(self.fusion.inputs, shapes[len(own) :], strict=True),
        )
        inputs = [broadcasting.following(each, shape, domain) for each, shape in named]
        canonical_shapes, canonical_options = self.canonical(shapes, options)
        plain = Workload(self.core, canonical_shapes, dtype, canonical_options)
        order = Options() if self.problem_type is Elementwise else options  # which has only one
        fusion = fitted(plain, self.fusion, [(each, domain) for each in inputs], order)
        workload = Workload(self.core, plain.shapes, dtype, plain.options, fusion)
        _ = workload.why_untunable  # raises if the kernel cannot see an input's axes
        return workload

    def result_shape(self, shapes: Shapes, options: Any) -> Shape:
        return self.core.result_shape(self.core_part(shapes), options)

    def lower(self, shapes: Shapes, dtype: str, options: Any) -> Problem | None:
        """Of the core, as the workload's operator is."""
        return self.core.lower(shapes, dtype, options)

    def scalars(self, options: Any) -> tuple[float, ...]:
        return self.core.scalars(options)

    def keeps_channels_last(self, shapes: Shapes, options: Any) -> bool:
        inputs = shapes[len(self.core_part(shapes)) :]
        are_images = all(len(shape) == len(shapes[0]) for shape in inputs)
        return are_images and self.core.keeps_channels_last(shapes, options)

    def in_training(self, workload: Workload) -> None:
        return None


@functools.cache
def fused(core: Operator, fusion: Fusion) -> FusedOperator:
    """One for each, and for good: the dispatch table knows an operator by its address."""
    return FusedOperator(core, fusion)


def fitted(
    core: Workload, fusion: Fusion, inputs: Iterable[tuple[Input, Shape]], order: Options
) -> Fusion:
    """As the workload holds it. Each input follows a shape of its own for the core's domain."""
    moved = tuple(_in_workload(tensor, domain, order, core) for tensor, domain in inputs)
    fusion = fusion._replace(inputs=moved)
    if fusion != UNFUSED:
        _check(core.operator, fusion)
        _check_call(core, fusion)
    return _with_plain_names(fusion)


def _in_workload(tensor: Input, domain: Shape, options: Options, workload: Workload) -> Input:
    target = workload.operator.domain(workload.shapes, workload.options)
    stored = broadcasting.in_memory_order(target, workload.options)
    follows = broadcasting.reshaped(tensor, domain, options, stored).follows
    return tensor._replace(follows=broadcasting.in_logical_order(follows, workload.options))


def _with_plain_names(fusion: Fusion) -> Fusion:
    """t0, t1 and so on, so that equal fusions share their records and binaries."""
    names = {each.name: f"t{number}" for number, each in enumerate(fusion.inputs)}
    return Fusion(
        substitute(fusion.prologue, names),
        substitute(fusion.epilogue, names),
        tuple(each._replace(name=names[each.name]) for each in fusion.inputs),
        fusion.returns_prologue,
    )


def _check(core: Operator, fusion: Fusion) -> None:
    has_prologue = fusion.prologue != UNFUSED.prologue
    if core.is_custom:
        raise InputError(f"{core.name} is a user's operator, which takes no prologue or epilogue")
    if core.problem_type is Attention:
        raise InputError(f"{core.name} takes no prologue or epilogue")
    if has_prologue and issubclass(core.problem_type, Contraction):
        raise InputError(f"{core.name} takes an epilogue, but no prologue")
    if fusion.returns_prologue and not has_prologue:
        raise InputError("returns_prologue needs a prologue")
    for part, expression, own, other in [
        ("a prologue", fusion.prologue, "x", "y"),
        ("an epilogue", fusion.epilogue, "y", "x"),
    ]:
        if own not in names_in(expression) or other in names_in(expression):
            raise InputError(f"{part} must use {own}, and cannot use {other}")
        if written_out(expression) > _MOST_LEAVES:
            raise InputError(f"{part} cannot nest its functions so deeply")
    if len(fusion.inputs) > MOST_INPUTS:
        raise InputError(f"a prologue and an epilogue read at most {MOST_INPUTS} arrays")


def _check_call(core: Workload, fusion: Fusion) -> None:
    operator = core.operator
    if core.is_backward:
        raise InputError("a backward workload takes no prologue or epilogue")
    call = core.shapes, core.options
    if fusion.returns_prologue and core.shapes[0] != operator.domain(*call):
        raise InputError(
            f"{operator.name} cannot return the prologue of an operand that broadcasts"
        )
    is_smaller = operator.result_shape(*call) != operator.domain(*call)
    if is_smaller and (fusion.returns_prologue or names_in(fusion.epilogue) != ["y"]):
        raise InputError(
            f"{operator.name}'s result is smaller than its operand, so its epilogue reads no "
            "arrays, and it cannot return its prologue"
        )
