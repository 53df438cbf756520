"""Autotuned TVM operators for MXNet, PyTorch and NumPy.

The names below, `tvmops.mxnet` and the command line are public. Every other module is private.
"""

from tvmops.api import dot, explain, mode, stats, tune

__all__ = ["dot", "explain", "mode", "stats", "tune"]
