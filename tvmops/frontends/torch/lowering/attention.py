"""The operators that `scaled_dot_product_attention` calls on a CPU, and what a GPU's share."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tvmops.frontends.torch.lowering.arguments import named, positions, require, require_one_dtype
from tvmops.frontends.torch.tensors import Tensor, layout_of
from tvmops.ir.attention import Attention, View
from tvmops.ir.problem import Problem
from tvmops.ir.tensor import Shape
from tvmops.ops.attention import ATTENTION, AttentionOptions, has_aligned_rows
from tvmops.ops.operator import Workload
from tvmops.runtime.routing import KernelCall, Lowered
from tvmops.runtime.table import Layout

UNUSUAL = "its arguments are unusual"


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    causal: int,
    mask: Tensor | None,
    scale: float | None,
) -> Lowered:
    given = named(q=q, k=k, v=v, mask=mask)
    workload = workload_of(given, dropout, causal)
    require(k.shape == v.shape, UNUSUAL)
    results = {"y": empty_like(q), "statistics": with_heads_inside(q.shape[:3], "float32")}
    return lowered(workload, scale, given, results, first_result=7)


def backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    logsumexp: Tensor,
    dropout: float,
    causal: int,
    mask: Tensor | None,
    scale: float | None,
) -> Lowered:
    given = named(q=q, k=k, v=v, mask=mask, y=y, dy=dy, statistics=logsumexp)
    workload = workload_of(given, dropout, causal)
    require(k.shape == v.shape, UNUSUAL)
    results = {f"d{name}": with_heads_inside(given[name].shape, q.dtype) for name in "qkv"}
    return lowered(workload, scale, given, results, first_result=10)


def variants(workload: Workload) -> list[Problem]:
    assert isinstance(workload.problem, Attention)
    return [replace(workload.problem, saves_logsumexp=True)]


def workload_of(given: dict[str, Tensor], dropout: float, causal: int) -> Workload:
    require(not dropout, "it has dropout")
    require_one_dtype({name: given[name] for name in given.keys() - {"mask", "statistics"}})
    options = AttentionOptions("mask" in given, causal=bool(causal), backward="dy" in given)
    arrays = [given[name] for name in ATTENTION.given(options)]
    shapes, dtypes = tuple(each.shape for each in arrays), {n: a.dtype for n, a in given.items()}
    has_usual_mask = dtypes.get("mask", "float32") in ("float32", dtypes["q"])
    require(has_usual_mask and "float" in dtypes["q"], UNUSUAL)
    ATTENTION.canonical(shapes, options)
    if options.backward:
        y = ATTENTION.result_shape(shapes, options)
        are_saved = (given["statistics"].shape, dtypes["statistics"]) == (y[:3], "float32")
        require(are_saved and given["dy"].shape == given["y"].shape == y, UNUSUAL)
    viewed = ATTENTION.viewed(shapes, [each.strides for each in arrays], dtypes["q"])
    require(bool(viewed), "the kernel needs arrays whose rows are contiguous")
    assert viewed
    return ATTENTION.workload(viewed, dtypes["q"], ATTENTION.with_dtypes(options, dtypes))


def empty_like(tensor: Tensor) -> Layout:
    shape, dtype = tensor.shape, tensor.dtype
    strides = torch.empty_like(torch.empty_strided(shape, tensor.strides, device="meta")).stride()
    require(has_aligned_rows(shape, strides, dtype), "its result's rows would not be contiguous")
    return layout_of(shape, dtype)._replace(strides=strides)


def with_heads_inside(shape: Shape, dtype: str) -> Layout:
    """As PyTorch's kernel leaves it, even along an axis of one element."""
    _, heads, length, *width = shape
    row = width[0] if width else 1
    strides = length * heads * row, row, heads * row, 1
    return layout_of(shape, dtype)._replace(strides=strides[: len(shape)])


def lowered(
    workload: Workload,
    scale: float | None,
    given: dict[str, Tensor],
    results: dict[str, Layout],
    first_result: int,
) -> Lowered:
    """A forward pass that returns no statistics leaves them in scratch memory."""
    (problem,) = variants(workload)
    assert isinstance(problem, Attention)
    strides, copies = {name: each.strides for name, each in given.items()}, {}
    for name in given.keys() & {"y", "dy"}:
        if not has_aligned_rows(given[name].shape, strides[name], workload.dtype):
            copies[given[name].position] = layout_of(given[name].shape, workload.dtype)
            strides[name] = ()
    strides |= {name: each.strides or () for name, each in results.items()}
    shapes = {name: problem.shape(name) for name in strides}
    shapes |= ATTENTION.named_shapes(workload.shapes, workload.options)
    if own := strides.get("statistics"):
        strides["statistics"] = (*own[:3], 1)
    views = {name: View.of(name, shapes[name], own) for name, own in strides.items()}
    places = {name: place for place, name in enumerate(results, first_result)}
    call = KernelCall(
        workload,
        positions(given, **places),
        AttentionOptions(scale=scale),
        problem.with_views(**views),
    )
    return Lowered([[call]], results=list(results.values()), copies=copies)


OPERATORS: dict[str, Callable[..., Lowered]] = {
    "_scaled_dot_product_flash_attention_for_cpu": forward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": backward,
}
