"""Python imports this at start-up under `tvmops run`. It may be a Python that lacks tvmops."""

import importlib.machinery
import importlib.util
import json
import os
import sys


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _watch() -> None:
    run = json.loads(os.environ.get("TVMOPS_RUN") or "{}")
    if run.get("prefix") == sys.prefix:
        if not importlib.util.find_spec("tvmops"):  # a checkout that is not installed
            sys.path.append(run["package_folder"])
        importlib.import_module("tvmops.running.watch").begin()


try:
    _run_the_hidden_sitecustomize()
finally:
    _watch()
