"""An XGBoost model of how close to its workload's best a candidate comes."""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgboost

from tvmops.ir.tensor import ITEM_BYTES
from tvmops.ops.operator import Workload
from tvmops.ops.options import words_of
from tvmops.schedules.family import Candidate

_PARAMETERS = {"max_depth": 5, "eta": 0.25, "min_child_weight": 1, "nthread": 1, "verbosity": 0}
_TREES = 40
_MOST_SAMPLES = 2000  # the latest; more would make each fit slower than a measurement
_REMEMBERED = 8192  # candidates, which is more than a space has
_LEAST_SAMPLES = 4
_EXPLORATION = 0.15

Features = dict[str, float]


class CostModel:
    """Learns from every workload at once, so that one shape's trials guide its neighbours'."""

    def __init__(self) -> None:
        self._samples: list[tuple[Workload, Features, float]] = []
        self._random = random.Random()
        # A search ranks its whole space after each trial.
        self._features = functools.lru_cache(_REMEMBERED)(_features)

    def learn(self, workload: Workload, candidate: Candidate, kernel_us: float) -> None:
        """A failed candidate's time is infinite."""
        if candidate.family.is_listed:
            self._samples.append((workload, _features(workload, candidate), 1 / kernel_us))

    def pick(self, workload: Workload, untried: Sequence[Candidate], count: int) -> list[Candidate]:
        """Mostly the best by the model, and a few at random in case it is wrong."""
        ranked = self._rank(workload, self._random.sample(untried, len(untried)))
        picked: list[Candidate] = []
        while ranked and len(picked) < count:
            explores = self._random.random() < _EXPLORATION
            picked.append(ranked.pop(self._random.randrange(len(ranked)) if explores else 0))
        return picked

    def _rank(self, workload: Workload, candidates: list[Candidate]) -> list[Candidate]:
        samples = self._samples[-_MOST_SAMPLES:]
        if len(samples) < _LEAST_SAMPLES or len(candidates) < 2:
            return candidates
        best: dict[Workload, float] = defaultdict(float)
        for measured, _, speed in samples:
            best[measured] = max(best[measured], speed)
        shares = np.array([speed / (best[measured] or 1) for measured, _, speed in samples])
        known = [features for _, features, _ in samples]
        names = sorted(set().union(*known))

        def matrix(rows: Sequence[Features], **labels: Any) -> xgboost.DMatrix:
            table = np.array([[row.get(name, np.nan) for name in names] for row in rows])
            return xgboost.DMatrix(table, nthread=1, **labels)

        # Telling the fast apart matters more than telling the slow apart.
        model = xgboost.train(_PARAMETERS, matrix(known, label=shares, weight=shares + 0.2), _TREES)
        scores = model.predict(matrix([self._features(workload, each) for each in candidates]))
        return [candidates[i] for i in np.argsort(-scores, kind="stable")]


def _features(workload: Workload, candidate: Candidate) -> Features:
    sizes = [size for shape in workload.shapes for size in shape]
    return {
        candidate.family.name: 1,
        "fused_inputs": len(workload.fusion.inputs),
        "item_bytes": ITEM_BYTES[workload.dtype],
        **dict.fromkeys([workload.operator.name, *words_of(workload.options)], 1),
        **{f"size_{axis}": math.log2(size) for axis, size in enumerate(sizes)},
        **candidate.fields,
        **candidate.features(workload.problem),
    }
