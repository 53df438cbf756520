"""The search for one workload's fastest kernel. Every trial goes to the log as it ends."""

import collections
import datetime
import math
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any, Literal

from tvmops.compiler import cache, toolchain
from tvmops.compiler.builders import Builders
from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.logs import log
from tvmops.logs.records import Comparison, Record
from tvmops.ops.operator import Workload
from tvmops.schedules.family import Candidate
from tvmops.tuning import evolution, kernel_harness
from tvmops.tuning.cost_model import CostModel
from tvmops.worker import Worker, WorkerTimeoutError

HANG_SECONDS = 10.0
_SLOWEST_USEFUL = 50  # a trial may take this many of the best kernel's calls
_FIRST_TRIAL_SECONDS = 600.0  # with no best yet, slow cannot be told from hung
_FINALISTS = 4
_FINALIST_RANGE = 1.1
_LEAST_BATCH = 4


@dataclass(frozen=True)
class Equipment:
    """What all of a command's searches share."""

    device: Device
    builders: Builders
    measurer: Worker
    evolver: Worker  # runs MetaSchedule's search
    model: CostModel
    threads: int


class Search:
    def __init__(
        self,
        workload: Workload,
        space: list[Candidate],
        equipment: Equipment,
        origin: Candidate | None = None,
    ) -> None:
        """With an `origin`, MetaSchedule proposes more candidates once the space is spent."""
        self._origin, self._proposed = origin, collections.deque[Candidate]()
        self.workload, self.space, self._tools = workload, space, equipment
        self.times: dict[Candidate, float] = {}  # in µs; infinite for a failure
        self.last_failure = ""
        self.setup_seconds = 0.0

    @property
    def best_us(self) -> float:
        return min(self.times.values(), default=math.inf)

    def admits(self, candidate: Candidate) -> bool:
        return not candidate.family.is_listed or candidate in self.space

    def try_until_one_works(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            if self.times.get(candidate, math.inf) == math.inf:
                self._try(candidate, self._tools.builders.build(candidate), math.inf)
            if self.times.get(candidate, math.inf) < math.inf:
                return

    def explore(self, seeds: list[Candidate], deadline: float, report: Callable[[], None]) -> None:
        """Try the seeds, then what the model suggests, until the deadline or the space's end."""
        builders, on_cpu = self._tools.builders, self._tools.device.kind == "cpu"
        batch = max(builders.size, _LEAST_BATCH)
        # A GPU can be timed while the next candidates build; a CPU cannot.
        enough = futures.ALL_COMPLETED if on_cpu else futures.FIRST_COMPLETED
        building = {builders.build(each): each for each in seeds if each not in self.times}
        while time.monotonic() < deadline:
            taken = {*self.times, *building.values()}
            untried = [candidate for candidate in self.space if candidate not in taken]
            for candidate in self._tools.model.pick(self.workload, untried, batch - len(building)):
                building[builders.build(candidate)] = candidate
            while len(building) < batch and (evolved := self._evolve(deadline)):
                building[builders.build(evolved)] = evolved
            if not building:
                break
            built, _ = futures.wait(building, deadline - time.monotonic(), enough)
            for build in built:
                if time.monotonic() < deadline:
                    self._try(building.pop(build), build, deadline)
                    report()
        for build in building:
            build.cancel()
        futures.wait([build for build in building if build.running()], HANG_SECONDS)

    def finalists(self, holders: list[Candidate]) -> list[Candidate]:
        """The fastest trials, and those that must not lose by bad luck, such as the last winner."""
        ranked = sorted(self.times, key=self.times.__getitem__)[:_FINALISTS]
        close = [each for each in ranked if self.times[each] < _FINALIST_RANGE * self.best_us]
        working = [each for each in holders if self.times.get(each, math.inf) < math.inf]
        return list(dict.fromkeys(close + working))

    def play_off(
        self, finalists: list[Candidate], seconds: float
    ) -> tuple[Candidate, kernel_harness.Measurement]:
        for build in [self._tools.builders.build(candidate) for candidate in finalists]:
            build.result()
        self._prepare()
        arguments = finalists, self._tools.threads, seconds
        timeout = seconds + _FIRST_TRIAL_SECONDS
        results = self._tools.measurer.call(kernel_harness.play_off, *arguments, timeout=timeout)
        return min(zip(finalists, results, strict=True), key=lambda pair: pair[1].kernel_us)

    def log_winner(
        self, winner: Candidate, measured: kernel_harness.Measurement, comparisons: list[Comparison]
    ) -> Record:
        binary = self._tools.builders.build(winner).result()
        fields = vars(measured) | {"comparisons": tuple(comparisons)}
        return self._log("winner", winner, source_hash=binary.source_hash, **fields)

    def _evolve(self, deadline: float) -> Candidate | None:
        origin, seconds = self._origin, deadline - time.monotonic()
        if origin and not self._proposed and seconds > 0:
            own = {each.config: us for each, us in self.times.items() if not each.family.is_listed}
            try:
                found = self._tools.evolver.call(evolution.propose, origin, own, timeout=seconds)
            except WorkerTimeoutError:
                found = []
            except TvmopsError as error:
                message = f"MetaSchedule cannot search '{self.workload}': {error}"
                warnings.warn(message.partition("\n")[0], RuntimeWarning, stacklevel=2)
                found = []
            self._proposed.extend(replace(origin, config=config) for config in found)
            self._origin = origin if found else None
        return self._proposed.popleft() if self._proposed else None

    def _try(
        self, candidate: Candidate, build: futures.Future[cache.Binary], deadline: float
    ) -> None:
        try:
            source_hash = build.result().source_hash
            self._prepare()
        except TvmopsError as error:
            cache.require_room()
            # Not logged: a missing tool or a full device is no fault of the config.
            self.times[candidate], self.last_failure = math.inf, str(error)
            return
        patience = min(HANG_SECONDS + _SLOWEST_USEFUL * self.best_us / 1e6, _FIRST_TRIAL_SECONDS)
        timeout = max(0, min(patience, deadline - time.monotonic() + 0.2))
        arguments = candidate, self._tools.threads, self.best_us
        try:
            fields = vars(
                self._tools.measurer.call(kernel_harness.try_candidate, *arguments, timeout=timeout)
            )
        except TvmopsError as error:
            if isinstance(error, WorkerTimeoutError) and timeout < patience:
                return  # the budget ran out, not the candidate's time
            self._tools.measurer.restart()  # it may have damaged the inputs or the CUDA context
            self.last_failure = str(error).partition("\n")[0]
            fields = {"failure": self.last_failure}
        record = self._log("trial", candidate, source_hash=source_hash, **fields)
        self.times[candidate] = record.kernel_us or math.inf
        self._tools.model.learn(self.workload, candidate, self.times[candidate])

    def _prepare(self) -> None:
        start = time.monotonic()
        self._tools.measurer.call(kernel_harness.prepare, self.workload, self._tools.device)
        self.setup_seconds = max(self.setup_seconds, time.monotonic() - start)

    def _log(self, kind: Literal["trial", "winner"], candidate: Candidate, **fields: Any) -> Record:
        device, family = self._tools.device, candidate.family
        record = Record(
            format=1,
            kind=kind,
            workload=str(self.workload),
            device=device.name,
            arch=device.arch,
            family=family.name,
            revision=family.revision,
            config=candidate.fields,
            tvm=toolchain.tvm_version(),
            date=datetime.date.today().isoformat(),
            threads=self._tools.threads,
            definition=self.workload.operator.fingerprint,
            **fields,
        )
        log.append(log.path_for(device), [record])
        return record
