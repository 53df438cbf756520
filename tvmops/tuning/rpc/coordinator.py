"""Sharing a tuning run's jobs among workers, and logging what they measure."""

import collections
import queue
import time
import warnings
from dataclasses import dataclass, field

import msgspec

from tvmops.device import Device
from tvmops.errors import TvmopsError
from tvmops.logs import log
from tvmops.logs.records import Record
from tvmops.ops.operator import Workload
from tvmops.tuning.priorities import Priorities
from tvmops.tuning.rpc import messages
from tvmops.tuning.rpc.links import Link, LinkError, Source
from tvmops.tuning.rpc.messages import Job, News
from tvmops.tuning.rpc.threads import in_background
from tvmops.tuning.targets import Target
from tvmops.tuning.tuner import Outcome, Reporter, Request

ABANDONED_SECONDS = 30.0  # for which a run without workers waits for one
_SEARCHING_SHARE = 0.75  # of the budget, where several workers search one workload
_MOST_KNOWN = 2000  # trials of other workloads that go with a job
_MOST_TRIES = 3  # a job that outlives as many workers may be what kills them


@dataclass
class _Task:
    workload: Workload
    weight: float
    part: tuple[int, int] = (0, 1)
    tries: int = 0


def agree_on_device(links: list[Link], target: Target | None) -> tuple[Device, list[Link]]:
    """The one device of those workers that suit the target, and those workers."""
    try:
        devices = {link: _device_of(link) for link in links}
    except LinkError as error:
        raise TvmopsError(f"a worker does not answer as tvmops's do: {error}") from None
    suited = {link: each for link, each in devices.items() if not target or target.takes(each)}
    found = ", ".join(sorted(set(map(str, (suited or devices).values()))))
    if not suited:
        raise TvmopsError(f"no worker has the device that --target names; they have {found}")
    if len(set(suited.values())) > 1:
        raise TvmopsError(f"one log is for one kind of device, but the workers have {found}")
    return next(iter(suited.values())), list(suited)


def _device_of(link: Link) -> Device:
    if (theirs := link.call("version")) != messages.version():
        raise TvmopsError(
            f"{link.name} runs {theirs}, and this machine {messages.version()}; install the same"
        )
    return msgspec.json.decode(link.call("device"), type=Device)


@dataclass
class Coordinator:
    """Each worker has a thread that only talks to it. All state belongs to `run`'s."""

    request: Request
    source: Source
    report: Reporter
    _events: "queue.SimpleQueue[tuple[Link, News | TvmopsError]]" = field(
        default_factory=queue.SimpleQueue
    )
    _idle: list[Link] = field(default_factory=list)
    _busy: dict[Link, _Task | None] = field(default_factory=dict)  # None while it starts
    _waiting: collections.deque[_Task] = field(default_factory=collections.deque)
    _dismissed: list[Link] = field(default_factory=list)
    _begun: set[Workload] = field(default_factory=set)
    _start: float | None = None  # when the first worker was ready
    _last_failure: str = ""

    def run(self, links: list[Link]) -> list[Outcome]:
        request = self.request
        self._outcomes = {str(workload): Outcome(workload) for workload in request.passes}
        # A stale winner still lends its config.
        logged = log.read_all()
        self._records = [r for r in logged if r.kind == "winner" or not r.staleness(request.device)]
        self._plan(len(links))
        for link in links:
            self._send(link, None, Job(None, request.framework))
        manned = time.monotonic()
        while self._waiting or any(self._busy.values()):
            for link in self.source.arrivals():
                self._send(link, None, Job(None, request.framework))
            while self._idle and self._waiting:
                self._assign(self._idle.pop(), self._waiting.popleft())
            if self._idle or self._busy:
                manned = time.monotonic()
            elif self._start is None or time.monotonic() - manned > ABANDONED_SECONDS:
                raise TvmopsError(
                    f"no worker is left ({self._last_failure}); "
                    "the same command resumes from the logged trials"
                )
            self._listen()
        return list(self._outcomes.values())

    def _plan(self, workers: int) -> None:
        """With more workers than workloads, each space is searched in parts, then closed whole."""
        request = self.request
        priorities = Priorities(request.passes, request.device, self._records)
        # A backward workload's job tunes its forward one too.
        covered = {each.forward() for each in request.workloads if each.is_backward}
        workloads = [each for each in priorities.in_order() if each not in covered]
        parts = 1 if request.refresh else max(1, workers // len(workloads))
        for workload in workloads:
            weight = float(len(workload.passes()))
            if priorities.are_counted:
                weight = priorities.costs[workload] + 1
            self._waiting += [_Task(workload, weight, (part, parts)) for part in range(parts)]

    def _assign(self, link: Link, task: _Task) -> None:
        request, left = self.request, self.request.budget - self._elapsed()
        if left <= 0 and task.workload not in self._begun:
            self._idle.append(link)  # the outcome says that it was not reached
            return
        self._begun.add(task.workload)
        if task.part == (0, 1):
            workers = 1 + len(self._idle) + len(self._busy)
            share = (
                workers * task.weight / (task.weight + sum(each.weight for each in self._waiting))
            )
        else:
            share = _SEARCHING_SHARE
        passes = set(map(str, task.workload.passes()))
        others = [
            each for each in self._records if each.kind == "trial" and each.workload not in passes
        ]
        job = Job(
            str(task.workload),
            request.framework,
            max(left * min(share, 1), 0.1),
            request.refresh,
            request.evolves,
            request.must_also_fit,
            task.part,
            (*others[-_MOST_KNOWN:], *(each for each in self._records if each.workload in passes)),
            task.workload.operator.fingerprint,
        )
        self._send(link, task, job)

    def _send(self, link: Link, task: _Task | None, job: Job) -> None:
        def follow() -> None:
            try:
                if task is None and (device := _device_of(link)) != self.request.device:
                    raise TvmopsError(f"it has {device}, and the log is for {self.request.device}")
                link.call("begin", msgspec.json.encode(job).decode())
                is_finished = False
                while not is_finished:
                    news = msgspec.json.decode(link.call("collect"), type=News)
                    is_finished = news.is_finished
                    self._events.put((link, news))
            except (TvmopsError, msgspec.DecodeError) as error:
                self._events.put((link, TvmopsError(error)))

        self._busy[link] = task
        in_background(follow)

    def _listen(self) -> None:
        try:
            link, event = self._events.get(timeout=0.2)
        except queue.Empty:
            return
        task = self._busy[link]
        if isinstance(event, TvmopsError) or (task is None and event.failure):
            self._dismiss(link, str(event) if isinstance(event, TvmopsError) else event.failure)
            return
        self._keep(event.records)
        if event.is_finished:
            del self._busy[link]
            self._idle.append(link)
            self._start = self._start or time.monotonic()
            if task:
                self._finish(task, event.failure)
        if task:
            workers = f"on {link.name}, of {len(self._busy) + len(self._idle)}"
            self.report(
                min(1, self._elapsed() / self.request.budget), f"tuning: {task.workload} {workers}"
            )

    def _keep(self, records: list[Record]) -> None:
        if records:
            log.append(log.path_for(self.request.device), records)
        self._records += records
        for record in records:
            if record.kind == "winner":
                self._outcomes[record.workload].winner = record

    def _finish(self, task: _Task, failure: str) -> None:
        if task.part == (0, 1):
            self._outcomes[str(task.workload)].failure = failure
        elif all(each.workload != task.workload for each in self._tasks()):
            self._waiting.append(_Task(task.workload, task.weight))

    def _dismiss(self, link: Link, cause: str) -> None:
        self._last_failure = f"{link.name}: {cause}"
        warnings.warn(f"tvmops goes on without {self._last_failure}", RuntimeWarning, stacklevel=2)
        self._dismissed.append(link)  # if its session closed, the tracker would offer it again
        if task := self._busy.pop(link):
            task.tries += 1
            if task.tries < _MOST_TRIES:
                self._waiting.appendleft(task)
            else:
                self._finish(task, f"{task.tries} workers were lost over it")

    def _tasks(self) -> list[_Task]:
        return [*self._waiting, *filter(None, self._busy.values())]

    def _elapsed(self) -> float:
        return time.monotonic() - self._start if self._start else 0
