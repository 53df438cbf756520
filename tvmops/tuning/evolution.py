"""MetaSchedule's evolutionary search and XGBoost model, as a source of candidates.

It runs in a worker. The tuner builds, verifies and times what it proposes, like any other kernel.
"""

import functools
import json
import math
import sys
import types
from collections.abc import Mapping
from typing import Any

from tvmops.compiler import codegen
from tvmops.device import usable_cores
from tvmops.ir.tensor import MOST_TENSORS
from tvmops.schedules.family import Candidate
from tvmops.schedules.metaschedule import Config, spell_workspaces

_BATCH = 8
_WARM_UP = 16  # trials before the model is believed
_MOST_RECOMPUTING = 8  # times the definition's arithmetic; such kernels can run for hours


def propose(default: Candidate, times: Mapping[Config, float]) -> list[Config]:
    """New configs for the default's workload. `times` are in µs, and infinite for failures."""
    evolution = _evolution(default)
    evolution.learn(times)
    return evolution.next_generation()


class _Evolution:
    def __init__(self, default: Candidate) -> None:
        codegen.start()
        # No rule here uses TVM's tensor intrinsics, which take up to a minute to import.
        sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("tensor_intrin"))
        from tvm.s_tir import meta_schedule

        from tvmops.schedules.metaschedule_kernel import unscheduled

        if sys.modules.get("torch", sys) is None:  # the model's libraries may take it for PyTorch
            del sys.modules["torch"]
        self._ms = ms = meta_schedule
        problem, device = default.variant, default.device
        self._on_gpu = device.kind == "cuda"
        function = unscheduled(problem, default.family.alignment(problem, problem))
        rules, cores = "cuda" if self._on_gpu else "llvm", usable_cores()
        limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}
        self._context = ms.TuneContext(
            _without_scalars(function),
            target=codegen.target_of(device) | (limits if self._on_gpu else {"num-cores": cores}),
            space_generator=ms.space_generator.PostOrderApply(None, rules, rules, rules),
            search_strategy=ms.search_strategy.EvolutionarySearch(
                population_size=64, init_min_unmeasured=2 * _BATCH, genetic_num_iters=2
            ),
            num_threads=1,
        )
        self._model = ms.cost_model.XGBModel(num_warmup_samples=_WARM_UP, num_tuning_cores=1)
        self._database = ms.database.MemoryDatabase()
        self._context.pre_tuning(2**30, _BATCH, None, self._database, self._model)
        self._learned: set[Config] = set()
        self._proposed: set[Config] = set()

    def learn(self, times: Mapping[Config, float]) -> None:
        """From the traces alone, so that an earlier run's trials teach it too."""
        from tvm.s_tir import Schedule
        from tvm.s_tir.schedule import Trace

        ms, context, candidates, results = self._ms, self._context, [], []
        for config in times.keys() - self._learned - {Config()}:
            schedule = Schedule(context.mod)
            Trace.apply_json_to_schedule(json.loads(config.trace), schedule)
            seconds = [times[config] / 1e6] if times[config] < math.inf else None
            candidates.append(ms.MeasureCandidate(schedule, []))
            results.append(ms.runner.RunnerResult(seconds, None if seconds else "failed"))
            if seconds:
                known = self._database.commit_workload(context.mod)
                record = ms.database.TuningRecord(schedule.trace, known, seconds, context.target)
                self._database.commit_tuning_record(record)
        self._learned |= times.keys()
        if candidates:
            self._model.update(context, candidates, results)

    def next_generation(self) -> list[Config]:
        """None when the space is spent."""
        from tvm.s_tir.analysis import estimate_tir_flops

        from tvmops.schedules.metaschedule_kernel import in_global_memory, specs_of

        most_flops = _MOST_RECOMPUTING * (estimate_tir_flops(self._context.mod) + 1)
        for _ in range(_BATCH):
            configs = []
            for candidate in self._context.generate_measure_candidates() or ():
                schedule = candidate.sch
                left = specs_of(in_global_memory(schedule.mod["main"])) if self._on_gpu else ()
                trace = json.dumps(schedule.trace.as_json(), default=_number, separators=(",", ":"))
                config = Config(trace, spell_workspaces(left))
                is_new = config not in self._proposed and config not in self._learned
                is_sensible = estimate_tir_flops(schedule.mod) <= most_flops
                if (
                    is_new
                    and is_sensible
                    and len(left) + len(schedule.mod["main"].params) <= MOST_TENSORS
                ):
                    configs.append(config)
                self._proposed.add(config)
            if configs:
                return configs
        return []


_evolution = functools.lru_cache(1)(_Evolution)


def _number(constant: Any) -> float:
    return constant.value  # type: ignore[no-any-return]


def _without_scalars(function: Any) -> Any:
    """MetaSchedule takes only arrays. A scalar's value changes no loop, so traces carry over."""
    from tvm import tirx

    scalars = [each for each in function.params if not tirx.is_buffer_var(each)]
    return function.specialize({each: tirx.const(0.5, "float32") for each in scalars})
