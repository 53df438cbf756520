"""Tune a few shapes, call `tvmops.dot` from MXNet code, and compare it with `mx.nd.dot`."""

import subprocess
import sys

import tvmops
import tvmops.mxnet  # before MXNet, which it makes importable under any NumPy 1.x

# isort: split
import mxnet as mx

SIZES = [(256, 256, 256), (64, 1024, 1024), (1000, 1000, 1000)]

on_gpu = mx.context.num_gpus() > 0
context, target, dtype = (mx.gpu(), "cuda", "float16") if on_gpu else (mx.cpu(), "llvm", "float32")
workloads = [f"dot {m}x{k} {k}x{n} {dtype}" for m, k, n in SIZES]


def command(name: str, *options: str) -> None:
    where = ["--target", target, "--framework", "mxnet"]
    print(f"\n$ tvmops {name} ...", *where, *options, flush=True)
    subprocess.run([sys.executable, "-m", "tvmops", name, *workloads, *where, *options], check=True)


command("tune", "--budget", "30s")

print("\nFrom MXNet code:")
for workload, (m, k, n) in zip(workloads, SIZES, strict=True):
    a = mx.nd.random.normal(shape=(m, k), ctx=context).astype(dtype)
    b = mx.nd.random.normal(shape=(k, n), ctx=context).astype(dtype)
    difference = (tvmops.dot(a, b) - mx.nd.dot(a, b)).abs().max().asscalar()
    explanation = tvmops.explain(tvmops.dot, a, b)
    print(f"{workload}: {explanation.path}, within {difference:.1e} of mx.nd.dot")
    print(f"  {explanation.reason}")

command("bench")
