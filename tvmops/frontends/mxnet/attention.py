"""Attention from MXNet's `batch_dot` and `softmax`, for arrays and symbols."""

import math
from typing import Any

import numpy as np

from tvmops.errors import InputError
from tvmops.frontends.call import Array, Call, Runner
from tvmops.frontends.mxnet.fronts import front_of, through_float32, through_nd


def native(call: Call) -> Runner:
    front, scale = front_of(call), call.options.scale

    def by_key_head(x: Array) -> Array:
        """The heads of a group are more rows of one matrix. Symbols can have no groups."""
        if not call.workload:
            return front.reshape(x, (-3, -2))
        return x.reshape(math.prod(call.shapes[1][:2]), -1, x.shape[-1])

    def by_head(x: Array, q: Array) -> Array:
        if not call.workload:
            return front.reshape_like(x, q, lhs_begin=0, lhs_end=1, rhs_begin=0, rhs_end=2)
        return x.reshape(*q.shape[:3], -1)

    def run(q: Array, k: Array, v: Array, mask: Array = None) -> Array:
        scaled = front.contrib.div_sqrt_dim(q) if scale is None else q * float(scale)
        scores = front.batch_dot(by_key_head(scaled), by_key_head(k), transpose_b=True)
        bias = _hiding(front, _up_to_own_key(front, q, k), q) if call.options.causal else None
        if mask is not None:
            own = _as_bias(call, mask, q)
            bias = own if bias is None else front.broadcast_add(bias, own)
            # softmax would give NaN for a query that sees no key.
            sees_a_key = front.max(front.BlockGrad(bias), axis=-1, keepdims=True) != -math.inf
            bias = front.where(front.broadcast_like(sees_a_key, bias), bias, front.zeros_like(bias))
        if bias is not None:
            scores = by_key_head(front.broadcast_add(by_head(scores, q), bias))
        y = by_head(front.batch_dot(front.softmax(scores), by_key_head(v)), q)
        return y if mask is None else front.broadcast_mul(y, sees_a_key)

    whole = through_nd(call, run)
    overflows = (call.dtype, call.kind) == ("float16", "cuda")  # as scores in that dtype may
    return through_float32(call, whole) if overflows else whole


def _as_bias(call: Call, mask: Array, q: Array) -> Array:
    front = front_of(call)
    if call.workload:
        mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    dtype = call.workload.options.mask_dtype if call.workload else _dtype_of_symbol(mask)
    if dtype == "bool":
        return _hiding(front, front.cast(mask, "float32"), q)
    return mask.astype(q.dtype, copy=False) if call.workload else mask


def _up_to_own_key(front: Any, q: Array, k: Array) -> Array:
    def numbers(x: Array, shape: tuple[int, ...]) -> Array:
        rows = front.cast(front.slice(x, (0, 0, None, 0), (1, 1, None, 1)), "float32")
        return front.reshape(front.contrib.arange_like(rows), shape)

    return front.broadcast_greater_equal(numbers(q, (1, 1, -1, 1)), numbers(k, (1, 1, 1, -1)))


def _hiding(front: Any, is_seen: Array, q: Array) -> Array:
    """Zeros and negative infinities in q's dtype, which a symbol does not know."""
    zero = front.zeros_like(front.slice(q, (0,) * 4, (1,) * 4))
    zeros = front.broadcast_like(zero, is_seen)
    return front.BlockGrad(front.where(is_seen, zeros, zeros - math.inf))


def _dtype_of_symbol(mask: Array) -> str:
    (dtype,) = mask.infer_type_partial()[1] or [None]
    if dtype is None:
        raise InputError("attention of symbols needs the mask's dtype, as from mask.astype('bool')")
    return np.dtype(dtype).name
