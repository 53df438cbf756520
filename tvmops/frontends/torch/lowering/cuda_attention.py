"""The operators that `scaled_dot_product_attention` calls on a GPU: flash, efficient and cuDNN's.

Each saves a natural logsumexp, in a shape of its own. Without dropout they leave their random
states uninitialised, and never read them.
"""

import os
from collections.abc import Callable
from dataclasses import replace

from tvmops.frontends.torch.lowering.arguments import named, require
from tvmops.frontends.torch.lowering.attention import (
    UNUSUAL,
    empty_like,
    lowered,
    with_heads_inside,
    workload_of,
)
from tvmops.frontends.torch.tensors import Tensor, layout_of
from tvmops.runtime.routing import Lowered
from tvmops.runtime.table import Layout

#: In the place of a result's dtype. See `NewTensor` in native/tensors.h.
INTEGER, PHILOX = -2, -3

_UINT64 = 29  # of c10::ScalarType
_WIDEST_FLASH = 256
_LOGSUMEXP_ROWS = 32  # to whose multiples the efficient kernel pads
_MOST_EFFICIENT_BATCH = 65535  # a larger one is computed in chunks, into other layouts


def flash(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: int, debug: int, scale: float | None
) -> Lowered:
    given = named(q=q, k=k, v=v)
    workload = workload_of(given, dropout, causal)
    _require_flash(q, k, v, causal)
    require(not debug, "it returns the weights")
    y = empty_like(q)
    if q.shape[2] == 1 and q.shape[1] > k.shape[1]:  # the heads are reshaped to queries, and back
        require(q._replace(strides=y.strides or ()).is_contiguous, UNUSUAL)
    results = {"y": y, "statistics": layout_of(q.shape[:3], "float32")}
    rest = *_lengths(q, k), Layout(_UINT64, (2,)), Layout(_UINT64, ()), layout_of((0,), q.dtype)
    return _followed_by(lowered(workload, scale, given, results, first_result=7), *rest)


def flash_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    logsumexp: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    queries: int,
    keys: int,
    dropout: float,
    causal: int,
    seed: Tensor | None,
    offset: Tensor | None,
    scale: float | None,
) -> Lowered:
    require(not (query_starts or key_starts), "its sequences are packed")
    given = named(q=q, k=k, v=v, y=y, dy=dy, statistics=logsumexp)
    workload = workload_of(given, dropout, causal)
    _require_flash(q, k, v, causal)
    results = {f"d{name}": empty_like(given[name]) for name in "qkv"}
    return lowered(workload, scale, given, results, first_result=15)


def efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    saves: int,
    dropout: float,
    causal: int,
    scale: float | None,
) -> Lowered:
    given = named(q=q, k=k, v=v, mask=mask)
    workload = workload_of(given, dropout, causal)
    _require_efficient(q, k, mask)
    results = {"y": with_heads_inside((*q.shape[:3], v.shape[3]), q.dtype)}
    rest = [Layout(PHILOX, ())] * 2
    if saves:
        is_whole = q.shape[2] % _LOGSUMEXP_ROWS == 0
        require(
            is_whole, "PyTorch's backward kernel needs a logsumexp that is padded with infinity"
        )
        results["statistics"] = layout_of(q.shape[:3], "float32")
    else:
        rest.insert(0, layout_of((*q.shape[:2], 0), "float32")._replace(strides=(q.shape[1], 1, 1)))
    return _followed_by(lowered(workload, scale, given, results, first_result=8), *rest)


def efficient_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    y: Tensor,
    logsumexp: Tensor,
    seed: Tensor | None,
    offset: Tensor | None,
    dropout: float,
    wanted: tuple[int, ...],
    causal: int,
    scale: float | None,
) -> Lowered:
    require(not (mask and wanted[3]), "its mask needs a gradient")
    unpadded = logsumexp._replace(shape=tuple(map(min, logsumexp.shape, q.shape)))
    given = named(q=q, k=k, v=v, mask=mask, y=y, dy=dy, statistics=unpadded)
    workload = workload_of(given, dropout, causal)
    _require_efficient(q, k, mask)
    results = {f"d{name}": with_heads_inside(given[name].shape, q.dtype) for name in "qkv"}
    return _followed_by(lowered(workload, scale, given, results, first_result=13), None)


def cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    saves: int,
    dropout: float,
    causal: int,
    debug: int,
    scale: float | None,
) -> Lowered:
    given = named(q=q, k=k, v=v)
    workload = workload_of(given, dropout, causal)
    _require_cudnn(q, mask)
    require(not debug, "it returns the weights")
    require(k.shape == v.shape, "the layout of its result depends on PyTorch's version")
    is_ragged = os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE", "0") != "0"
    require(not is_ragged, "TORCH_CUDNN_SDPA_AVOID_RECOMPILE changes the layout of its logsumexp")
    results = {"y": empty_like(q)}
    rest = [*_lengths(q, k), layout_of((), "int64"), layout_of((), "int64"), None]
    if saves:
        results["statistics"] = layout_of((*q.shape[:3], 1), "float32")
    else:
        rest.insert(0, None)
    return _followed_by(lowered(workload, scale, given, results, first_result=9), *rest)


def cudnn_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    logsumexp: Tensor | None,
    seed: Tensor | None,
    offset: Tensor | None,
    mask: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    queries: int,
    keys: int,
    dropout: float,
    causal: int,
    scale: float | None,
) -> Lowered:
    require(not (query_starts or key_starts), "its sequences are packed")
    require(logsumexp is not None and logsumexp.shape[3:] == (1,), UNUSUAL)
    assert logsumexp
    statistics = logsumexp._replace(shape=logsumexp.shape[:3])
    given = named(q=q, k=k, v=v, y=y, dy=dy, statistics=statistics)
    workload = workload_of(given, dropout, causal)
    _require_cudnn(q, mask)
    results = {f"d{name}": empty_like(given[name]) for name in "qkv"}
    return lowered(workload, scale, given, results, first_result=16)


def _require_flash(q: Tensor, k: Tensor, v: Tensor, causal: int) -> None:
    _require_half_vectors(q)
    require(k.shape == v.shape and q.shape[3] <= _WIDEST_FLASH, UNUSUAL)
    require(not causal or q.shape[2] == k.shape[2], "its causal mask ends at the last key")


def _require_efficient(q: Tensor, k: Tensor, mask: Tensor | None) -> None:
    require(q.shape[1] == k.shape[1] and q.shape[0] <= _MOST_EFFICIENT_BATCH, UNUSUAL)
    if mask:
        require((mask.shape, mask.dtype) == ((*q.shape[:3], k.shape[2]), q.dtype), UNUSUAL)
        # It multiplies by log2(e), so a row of a wider dtype's lowest value hides every key.
        require(q.dtype == "float16", "PyTorch's kernel treats a huge mask as infinite")


def _require_cudnn(q: Tensor, mask: Tensor | None) -> None:
    _require_half_vectors(q)
    require(not mask, "what a fully masked row gives depends on cuDNN's version")


def _require_half_vectors(q: Tensor) -> None:
    """PyTorch raises its own error for the rest."""
    require(q.dtype in ("float16", "bfloat16") and q.shape[3] % 8 == 0, UNUSUAL)


def _lengths(q: Tensor, k: Tensor) -> tuple[Layout | None, ...]:
    """Where packed sequences would start, then the longest lengths."""
    return None, None, Layout(INTEGER, (q.shape[2],)), Layout(INTEGER, (k.shape[2],))


def _followed_by(computed: Lowered, *rest: Layout | None) -> Lowered:
    return replace(computed, results=[*computed.results, *rest])


OPERATORS: dict[str, Callable[..., Lowered]] = {
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_backward": flash_backward,
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
    "_scaled_dot_product_cudnn_attention": cudnn,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
}
