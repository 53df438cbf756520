"""Autotuned TVM operators for MXNet, PyTorch and NumPy.

The names below, `tvmops.mxnet` and the command line are public. Every other module is private.
"""

from tvmops.api import (
    add,
    attention,
    batch_dot,
    compile,
    conv2d,
    copy,
    cross_entropy,
    dense,
    dot,
    explain,
    groupnorm,
    layernorm,
    log_softmax,
    mode,
    mul,
    operator,
    patch,
    rmsnorm,
    softmax,
    stats,
    sum,
    tune,
)

__all__ = [
    "add",
    "attention",
    "batch_dot",
    "compile",
    "conv2d",
    "copy",
    "cross_entropy",
    "dense",
    "dot",
    "explain",
    "groupnorm",
    "layernorm",
    "log_softmax",
    "mode",
    "mul",
    "operator",
    "patch",
    "rmsnorm",
    "softmax",
    "stats",
    "sum",
    "tune",
]
