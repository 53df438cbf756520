"""Cheaper arguments for `scaled_dot_product_attention`, in TorchDynamo's graph.

A program that is being traced cannot look at its mask. So transformers passes even a causal or an
empty one, and repeats the key heads for it, although the fastest kernels take neither.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.backends import cuda
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from tvmops.frontends.torch.fusing import constants
from tvmops.frontends.torch.fusing.dynamo_nodes import example_of, may_change, name_of

#: Added to a score in float32, less than this leaves nothing of it.
ABSORBING = -1e8

_SDPA = functional.scaled_dot_product_attention
_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def simplify(module: fx.GraphModule) -> None:
    value_of = constants.evaluator(module)
    chooses_kernels = any("sdpa_kernel" in name_of(each) for each in module.graph.nodes)
    for node in module.graph.find_nodes(op="call_function", target=_SDPA):
        given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        mask = given.get("attn_mask")
        if mask and not given.get("is_causal") and (value := value_of(mask)) is not None:
            given |= _in_place_of(value, example_of(given["query"]), example_of(given["key"]))
        if mask := given.get("attn_mask"):
            given["attn_mask"] = _with_contiguous_rows(mask, node, example_of(given["query"]))
        has_more_inputs = any(isinstance(given.get(name), fx.Node) for name in _PARAMETERS[3:])
        if not (has_more_inputs or given.get("enable_gqa") or chooses_kernels):
            given |= _with_grouped_heads(node, given)
        node.args, node.kwargs = (), given


def _in_place_of(mask: Tensor, q: Tensor, k: Tensor) -> dict[str, Any]:
    """The arguments that mean the same as a constant mask, if any do."""
    lengths = q.shape[-2], k.shape[-2]
    if mask.ndim > q.ndim or not all(isinstance(each, int) for each in lengths):
        return {}
    is_seen, is_hidden = (
        (mask, ~mask) if mask.dtype == torch.bool else (mask == 0, mask < ABSORBING)
    )
    if is_seen.all():
        return {"attn_mask": None}
    causal = torch.ones(lengths, dtype=torch.bool, device=mask.device).tril()
    is_causal = lengths[0] == lengths[1] and torch.where(causal, is_seen, is_hidden).all()
    return {"attn_mask": None, "is_causal": True} if is_causal else {}


def _with_contiguous_rows(mask: fx.Node, call: fx.Node, q: Tensor) -> fx.Node:
    """No fused kernel takes a permuted mask, such as T5's, and the last resort is far slower."""
    own = example_of(mask)
    is_half_on_gpu = q.is_cuda and q.dtype in (torch.float16, torch.bfloat16)
    if not (is_half_on_gpu and own.dtype in (q.dtype, torch.bool) and own.ndim):
        return mask
    is_broadcast = any(statically_known_true(each == 0) for each in own.stride())
    if is_broadcast or statically_known_true(own.stride(-1) == 1):  # a copy would be no quicker
        return mask
    with call.graph.inserting_before(call):
        copy = call.graph.call_method("contiguous", (mask,))
    copy.meta["example_value"] = own.contiguous()
    return copy


def _with_grouped_heads(call: fx.Node, given: dict[str, Any]) -> dict[str, Any]:
    keys, values = (_unrepeated(given[name], call) for name in ("key", "value"))
    if not (keys and values and example_of(keys).shape == example_of(values).shape):
        return {}
    q, k, v = example_of(given["query"]), example_of(keys)[:, :, 0], example_of(values)[:, :, 0]
    if q.shape[:-2] != example_of(given["key"]).shape[:-2]:
        return {}
    # The efficient kernel takes no grouped heads, and the last resort is far slower.
    options = given.get("dropout_p", 0.0), given.get("is_causal", False), True
    if not (q.is_cpu or cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, *options))):
        return {}
    with call.graph.inserting_before(call):
        first_of_group = slice(None), slice(None), 0
        key, value = (
            call.graph.call_function(operator.getitem, (each, first_of_group))
            for each in (keys, values)
        )
    return {"key": key, "value": value, "enable_gqa": True}


def _unrepeated(heads: fx.Node, reader: fx.Node) -> fx.Node | None:
    """The `expand` of `x[:, :, None].expand(...).reshape(...)`, which repeats each head."""
    if name_of(heads) != "reshape" or name_of(source := heads.all_input_nodes[0]) != "expand":
        return None
    expanded, result = example_of(source), example_of(heads)
    if expanded.ndim != 5 or not all(isinstance(each, int) for each in expanded.shape):
        return None
    batch, key_heads, group, *rows = expanded.shape
    is_repeated = expanded.stride(2) == 0 and result.shape == (batch, key_heads * group, *rows)
    between = (each for each in reader.graph.nodes if heads < each < reader)
    is_changed = any(may_change(each, [source, heads]) for each in between)
    return source if is_repeated and not is_changed else None
