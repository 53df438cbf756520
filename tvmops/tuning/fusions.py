"""Tuning what a compiled model's graphs ask for, within one budget for them all."""

import time
from collections import Counter, defaultdict
from pathlib import Path

import msgspec

from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.frontends import dispatch
from tvmops.fusion.choosing import Target
from tvmops.logs import log
from tvmops.logs.records import UNDECODABLE, Settings
from tvmops.ops.operator import Workload
from tvmops.runtime import loading

_DEFAULT_BUDGET = 90.0
_DEFAULT_SECONDS_EACH = 15.0
#: Of the time for searching, which is kept for a backward graph, another shape, or what takes the
#: place of a fusion that lost.
_RESERVE = 0.4


class _Skipped(msgspec.Struct, frozen=True):
    """A workload that a budget left without a comparison. Only a larger one tries it again."""

    framework: str
    settings: Settings
    workload: str
    budget: float


class FusionTuner:
    def __init__(self, budget: float | None) -> None:
        self._is_default = budget is None
        self._budget = self._left = budget or _DEFAULT_BUDGET

    def __call__(self, workloads: Counter[Workload], target: Target) -> bool:
        caller = target.caller(next(iter(workloads)))
        if caller.capturing:
            return False
        path = _skipped_path(target.device)
        skipped = {
            msgspec.structs.replace(each, budget=self._budget)
            for each in _read(path)
            if each.budget >= self._budget
        }
        wanted: dict[_Skipped, Workload] = {}
        by_settings = defaultdict[Settings, Counter[Workload]](Counter)
        for workload, count in workloads.items():
            settings = target.caller(workload).settings
            entry = _Skipped(caller.framework, settings, str(workload), self._budget)
            if entry not in skipped:
                wanted[entry], by_settings[settings][workload] = workload, count
        try:
            tuned = {
                workload
                for settings, counts in by_settings.items()
                for workload in self._tune(counts, target, caller.framework, settings)
            }
            _append(path, [entry for entry, each in wanted.items() if each not in tuned])
        except (OSError, TvmopsError) as error:  # the model still runs, with what the logs have
            self._left = 0
            loading.warn_once(f"tvmops cannot tune this model's fusions: {error}")
            return False
        return bool(tuned)

    def _tune(
        self, counts: Counter[Workload], target: Target, framework: str, settings: Settings
    ) -> list[Workload]:
        """Returns those that now have a comparison on record."""
        if self._left <= 0:
            return []
        from tvmops.display import progress_bar
        from tvmops.tuning.tuner import Request, run_tuner  # XGBoost takes a second to import

        most = _DEFAULT_SECONDS_EACH * len(counts) if self._is_default else self._left
        request = Request(
            list(counts),
            target.device,
            min(self._left, most),
            framework,
            settings,
            calls=counts,
            has_compiler=bool(target.compiler),
            reserve=_RESERVE,
        )
        start = time.monotonic()
        try:
            with progress_bar() as report:
                outcomes = run_tuner(request, report)
            return [each.workload for each in outcomes if each.winner and each.winner.comparisons]
        finally:
            self._left -= time.monotonic() - start
            dispatch.forget()


def _skipped_path(device: Device) -> Path:
    return log.path_for(device).with_suffix(".skipped")


def _read(path: Path) -> list[_Skipped]:
    """Without the file, a process only measures again."""
    try:
        return msgspec.json.Decoder(_Skipped).decode_lines(path.read_bytes())
    except (OSError, *UNDECODABLE):
        return []


def _append(path: Path, entries: list[_Skipped]) -> None:
    if entries:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(entries))
