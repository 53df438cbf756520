"""A whole tuning run: one budget for all workloads, and each winner's comparisons."""

import contextlib
import functools
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import dataclass, field

from tvmops import schedules
from tvmops.compiler import binaries
from tvmops.compiler.builders import Builders
from tvmops.device import Device, usable_cores
from tvmops.errors import TvmopsError
from tvmops.fusion.choosing import faces_compiler
from tvmops.logs import log
from tvmops.logs.records import Comparison, Record, Settings
from tvmops.ops.operator import Workload
from tvmops.runtime import native_runtime, policy
from tvmops.schedules.family import Candidate
from tvmops.tuning import compiler_benchmark, framework_benchmark, kernel_harness, limits, timing
from tvmops.tuning.cost_model import CostModel
from tvmops.tuning.pools import FrameworkWorker, framework_workers
from tvmops.tuning.priorities import Priorities
from tvmops.tuning.search import Equipment, Search
from tvmops.tuning.seeds import Seeds
from tvmops.worker import Worker

_COMPARING_SHARE = 0.3  # of the budget, for play-offs and comparisons with frameworks
_COMPARISON_SECONDS = (0.3, 3.0)
_COMPILING_SECONDS = {"cuda": 1.5, "cpu": 4.0}  # that a framework's compiler takes over a workload
_AHEAD = 4  # workloads for each builder, of which a refresh finds many built already
_NEIGHBOURS = 3  # whose configs a search begins with
_SEARCHING_SHARE = 0.5  # of the budget, which minor workloads leave to the search


@dataclass(frozen=True)
class Request:
    workloads: list[Workload]
    device: Device
    budget: float  # seconds, counted from the end of start-up
    framework: str | None = None  # None is every installed one
    settings: Settings | None = None  # None is each framework's own
    refresh: bool = False
    must_also_fit: Device | None = None  # narrows the space to another GPU's
    #: If a program calls some more than once, the budget follows its time. Else shares are equal.
    calls: Mapping[Workload, int] = field(default_factory=dict)
    evolves: bool = False  # whether MetaSchedule searches, in place of the families' spaces
    #: Which of how many parts of each space to search. Only a search of the whole has a winner.
    part: tuple[int, int] = (0, 1)
    #: Whether the workloads are parts of a graph that the framework's compiler would generate.
    has_compiler: bool = False
    #: The share of the time for searching that is left unspent, for later requests.
    reserve: float = 0

    @functools.cached_property
    def passes(self) -> Counter[Workload]:
        """The workloads, and the forward ones of those that are backward, with their calls."""
        counted: Counter[Workload] = Counter()
        for workload in self.workloads:
            for own in workload.passes():
                counted[own] = max(counted[own], self.calls.get(workload, 1))
        return counted


@dataclass
class Outcome:
    """With neither a winner nor a failure, the budget did not reach the workload."""

    workload: Workload
    winner: Record | None = None
    failure: str = ""


#: Told the share of the budget that is spent, and what is going on.
Reporter = Callable[[float, str], None]


def default_budget(workloads: int) -> float:
    """Later workloads need less: they inherit the earlier ones' builds and model."""
    return 30.0 * min(workloads, 4) + 10.0 * max(workloads - 4, 0)


def run_tuner(request: Request, report: Reporter = lambda spent, doing: None) -> list[Outcome]:
    with contextlib.closing(
        WorkerPool(request.device, request.framework, request.settings)
    ) as pool:
        return pool.tune(request, report)


class WorkerPool:
    """The workers for one device. They start at the first need, and serve many requests."""

    def __init__(
        self, device: Device, framework: str | None, settings: Settings | None, sharers: int = 1
    ) -> None:
        """`sharers` is how many pools build on this machine's cores."""
        self._device, self._framework, self._settings = device, framework, settings
        self._sharers, self._stack = sharers, contextlib.ExitStack()
        self._started: tuple[Builders, Worker, Worker, list[FrameworkWorker]] | None = None

    def start(self) -> tuple[Builders, Worker, Worker, list[FrameworkWorker]]:
        if not self._started:
            builders = Builders(usable_cores() // self._sharers)
            measurer, evolver = kernel_harness.new_worker(), Worker()
            for each in (builders, measurer, evolver):
                self._stack.callback(each.close)
            starting, background = builders.start(), futures.ThreadPoolExecutor()
            runtime = background.submit(native_runtime.build)
            peers = self._stack.enter_context(
                framework_workers(self._device, self._framework, self._settings)
            )
            runtime.result()  # or each peer would build it
            hooks = [
                background.submit(peer.run, framework_benchmark.build_native_libraries)
                for peer in peers
            ]
            background.shutdown(wait=False)
            # A GPU is searched while the hooks build. A peer's next call waits for its own.
            for hook in hooks if self._device.kind == "cpu" else ():
                hook.result()
            for builder in starting:
                builder.result()
            self._started = builders, measurer, evolver, peers
        return self._started

    def tune(self, request: Request, report: Reporter) -> list[Outcome]:
        outcomes = {each: Outcome(each) for each in request.passes}
        for outcome in outcomes.values():
            outcome.failure = limits.refusal(outcome.workload, self._device)
        if measurable := [each for each in outcomes if not outcomes[each].failure]:
            report(0, "starting workers")
            builders, measurer, evolver, peers = self.start()
            threads = _count_threads(peers, measurable[0], self._device)
            equipment = Equipment(self._device, builders, measurer, evolver, CostModel(), threads)
            _Run(request, equipment, peers, report).tune(outcomes)
        return list(outcomes.values())

    def close(self) -> None:
        self._stack.close()


def _count_threads(peers: list[FrameworkWorker], workload: Workload, device: Device) -> int:
    """A CPU search uses as many threads as the first framework would give the kernel."""
    if device.kind != "cpu":
        return 0
    if peers:
        return peers[0].run(framework_benchmark.caller, workload, device).settings.threads
    return usable_cores()


@dataclass
class _Run:
    request: Request
    equipment: Equipment
    peers: list[FrameworkWorker]
    report: Reporter
    _start: float = field(default_factory=time.monotonic)
    _searches: dict[Workload, Search] = field(default_factory=dict)
    _from_neighbours: dict[Search, list[Candidate]] = field(default_factory=dict)

    def tune(self, outcomes: Mapping[Workload, Outcome]) -> None:
        records = log.read_all()
        calls = {each: n for each, n in self.request.passes.items() if not outcomes[each].failure}
        self._priorities = Priorities(calls, self.request.device, records)
        self._known = Seeds(records, self.request.device)
        self._trials = self._earlier_trials(records)
        order = [outcomes[each] for each in self._priorities.in_order() if each in calls]
        if self.request.refresh:
            self._refresh(order)
        else:
            self._share_budget(self._open_in_order(order))

    def _refresh(self, order: list[Outcome]) -> None:
        """One after another, so that each workload's reference is computed once for its kernel."""
        workloads, ahead = [each.workload for each in order], _AHEAD * self.equipment.builders.size
        for position, outcome in enumerate(order):
            if position and self._seconds_left() <= 0:
                break
            self._build_ahead(workloads[position : position + ahead])
            outcome.failure = self._open(search := self._search(outcome.workload))
            if not outcome.failure:
                self._close(search, outcome)

    def _share_budget(self, reached: list[tuple[Outcome, Search]]) -> None:
        owed = sum(self._closing_seconds(search) for _, search in reached)
        reserved = self.request.reserve * (self._seconds_left() - owed)
        for position, (outcome, search) in enumerate(reached):
            waiting = [search for _, search in reached[position:]]
            spare = (
                self._seconds_left() - sum(map(self._closing_seconds, waiting)) - max(reserved, 0)
            )
            if spare > 0:
                share = self._weight(search) / sum(map(self._weight, waiting))
                deadline = time.monotonic() + spare * share
                search.explore(self._seeds(search), deadline, self._reporter(search))
            if self.request.part == (0, 1):
                self._close(search, outcome)

    def _open_in_order(self, outcomes: list[Outcome]) -> list[tuple[Outcome, Search]]:
        """As many as the budget has room to time against the frameworks."""
        order = [each.workload for each in outcomes]
        minor, owed = self._priorities.minor(), 0.0
        reached: list[tuple[Outcome, Search]] = []
        for position, workload in enumerate(order):
            spare = self._seconds_left() - owed
            if reached and spare < owed / len(reached):
                break
            if workload in minor and spare < _SEARCHING_SHARE * self.request.budget:
                continue
            search, outcome = self._search(workload), outcomes[position]
            self._build_ahead(order[position : position + self.equipment.builders.size])
            outcome.failure = self._open(search)
            if not outcome.failure:
                reached.append((outcome, search))
                owed += self._closing_seconds(search)
        return reached

    def _build_ahead(self, workloads: list[Workload]) -> None:
        """If the first one's kernel must be built, the other cores build those of the next."""
        firsts = (self._first_kernels(self._search(each))[:1] for each in workloads)
        if (first := next(firsts)) and not binaries.find(first[0]):
            kernels = dict.fromkeys(itertools.chain(first, *firsts))
            futures.wait(list(map(self.equipment.builders.build, kernels)))

    def _weight(self, search: Search) -> float:
        is_counted = self._priorities.are_counted
        return self.request.passes[search.workload] * search.best_us if is_counted else 1

    def _search(self, workload: Workload) -> Search:
        if workload not in self._searches:
            search = self._searches[workload] = self._new_search(workload)
            for candidate, kernel_us in self._trials.get(workload, ()):
                if search.admits(candidate):
                    search.times[candidate] = kernel_us
        return self._searches[workload]

    def _new_search(self, workload: Workload) -> Search:
        request, (part, parts) = self.request, self.request.part
        defaults, other = (
            schedules.defaults(workload.problem, request.device),
            request.must_also_fit,
        )
        evolves = request.evolves or (
            workload.operator.is_custom and not any(each.family.is_listed for each in defaults)
        )
        listed = [] if evolves else schedules.space(workload.problem, request.device)[part::parts]
        space = [
            candidate
            for candidate in dict.fromkeys([*listed, *defaults])
            if not other or candidate.family.candidate(candidate.config, workload.problem, other)
        ]
        origin = schedules.unscheduled(workload.problem, request.device) if evolves else None
        return Search(workload, space, self.equipment, origin)

    def _earlier_trials(
        self, records: list[Record]
    ) -> dict[Workload, list[tuple[Candidate, float]]]:
        """With their times in µs. Those of every workload teach the model."""
        device, found = self.request.device, defaultdict(list)
        # A winner's time is from a longer, hotter run, and would look slow beside the trials'.
        trials = [record for record in records if record.kind == "trial"]
        for record in [] if self.request.refresh else trials:
            if record.staleness(device) or record.threads != self.equipment.threads:
                continue
            workload = log.workload_of(record)
            candidate = policy.candidate_of(record, workload, device)
            if candidate and not limits.refusal(workload, device):
                found[workload].append((candidate, record.kernel_us or math.inf))
                self.equipment.model.learn(workload, *found[workload][-1])
        return found

    def _logged(self, search: Search, other: Workload | None = None) -> list[Candidate]:
        found = self._known.of(other or search.workload, search.workload)
        return [each for each in found if search.admits(each) or self.request.evolves]

    def _defaults(self, search: Search) -> list[Candidate]:
        defaults = schedules.defaults(search.workload.problem, self.request.device)
        return [candidate for candidate in defaults if candidate in search.space]

    def _seeds(self, search: Search) -> list[Candidate]:
        """What won elsewhere comes before the default, since a short budget tries only one."""
        defaults, near = self._defaults(search), self._of_neighbours(search)
        won = [*self._logged(search)[:2], *self._of_core(search)]
        if self.request.device.kind == "cuda":  # whose defaults can take five times as long
            won += near[:1]
        return list(dict.fromkeys([*won, *defaults[:1], *near, *defaults]))

    def _of_neighbours(self, search: Search) -> list[Candidate]:
        """Kept, since building ahead asks for them once for each builder."""
        if search not in self._from_neighbours:
            found = dict.fromkeys(self._known.of_neighbours(search.workload))
            self._from_neighbours[search] = list(filter(search.admits, found))[:_NEIGHBOURS]
        return self._from_neighbours[search]

    def _of_core(self, search: Search) -> list[Candidate]:
        workload = search.workload
        return self._logged(search, workload.core())[:1] if workload.is_fused else []

    def _first_kernels(self, search: Search) -> list[Candidate]:
        """If this device can run none of the logged configs, a refresh takes the next best."""
        if not self.request.refresh:
            return self._seeds(search)
        if not self._known.has(search.workload):
            return []
        return self._logged(search) or self._seeds(search)

    def _open(self, search: Search) -> str:
        """Measure a first kernel, so that the workload has a winner whatever happens later."""
        self._reporter(search)()
        if not (first := self._first_kernels(search)):
            return "no logged config to refresh" if self.request.refresh else "no kernel takes it"
        search.try_until_one_works(first)
        return search.last_failure if search.best_us == math.inf else ""

    def _close(self, search: Search, outcome: Outcome) -> None:
        workload, seconds = search.workload, self._comparison_seconds()
        self.report(self._spent(), f"{workload}: timing the winner")
        try:
            # On a shared CPU, another tenant can double a trial's time.
            default = self._defaults(search)[:1] if self.request.device.kind == "cpu" else []
            finalists = search.finalists([*self._logged(search)[:1], *default])
            is_settled = self.request.device.kind == "cuda" and not finalists[1:]
            winner, measured = search.play_off(finalists, 0 if is_settled else seconds)
            compared = [self._compare(peer, workload, winner, seconds) for peer in self.peers]
        except TvmopsError as error:
            outcome.failure = str(error)
            for worker in (self.equipment.measurer, *self.peers):
                worker.restart()  # its CUDA context may be spoilt
        else:
            outcome.winner = search.log_winner(
                winner, measured, [each for own in compared for each in own]
            )

    def _compare(
        self, peer: FrameworkWorker, workload: Workload, winner: Candidate, seconds: float
    ) -> list[Comparison]:
        if self._faces_compiler(workload):
            return peer.run(compiler_benchmark.compare, workload, winner, seconds)
        found = peer.run(framework_benchmark.compare, workload, winner, seconds)
        if workload.is_fused:  # it may have been recorded from a compiled graph
            with contextlib.suppress(TvmopsError):
                found += peer.run(compiler_benchmark.compare, workload, winner, seconds)
        return found

    def _comparison_seconds(self) -> float:
        timings = len(self.request.workloads) * (1 + len(self.peers))
        least, most = _COMPARISON_SECONDS
        if self.request.refresh and self.request.device.kind == "cuda":
            return 0
        return min(max(_COMPARING_SHARE * self.request.budget / timings, least), most)

    def _closing_seconds(self, search: Search) -> float:
        """An estimate of `_close`. A round is about eight calls of a slow kernel."""
        timing_seconds = max(
            self._comparison_seconds(), 8 * timing.MIN_ROUNDS * search.best_us / 1e6
        )
        compiling = (
            self._faces_compiler(search.workload) * _COMPILING_SECONDS[self.request.device.kind]
        )
        return (1 + len(self.peers)) * (timing_seconds + search.setup_seconds) + compiling

    def _faces_compiler(self, workload: Workload) -> bool:
        return self.request.has_compiler and faces_compiler(workload)

    def _seconds_left(self) -> float:
        return self.request.budget - (time.monotonic() - self._start)

    def _spent(self) -> float:
        return min(1, 1 - self._seconds_left() / self.request.budget)

    def _reporter(self, search: Search) -> Callable[[], None]:
        def report() -> None:
            best = f", best {search.best_us:,.1f} µs" if search.best_us < math.inf else ""
            space = f" of {len(search.space)}" if len(search.times) < len(search.space) else ""
            tried = f"{len(search.times)}{space} tried{best}"
            self.report(self._spent(), f"{search.workload}: {tried}")

        return report
