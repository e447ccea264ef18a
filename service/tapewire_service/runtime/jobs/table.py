"""A namespace's jobs: submitting, queueing, cancelling and deleting them."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from tapewire.errors import Conflict, Error, NotFound, ResourceExhausted, Unavailable, quote
from tapewire_service import threads
from tapewire_service.backends.base import Device
from tapewire_service.context import Check
from tapewire_service.runtime.execution.registry import Registry
from tapewire_service.runtime.execution.runs import TaskContext
from tapewire_service.runtime.feeds.table import Feeds
from tapewire_service.runtime.jobs import rows
from tapewire_service.runtime.jobs.job import Job, Ticket
from tapewire_service.runtime.jobs.metric_log import MetricLog
from tapewire_service.runtime.jobs.plan import Plan, Request, columns_of, plan_of
from tapewire_service.runtime.jobs.runner import Runner, Surroundings, save_state
from tapewire_service.runtime.memory.buffers import MemoryAccount
from tapewire_service.runtime.persistence.keeper import Keeper
from tapewire_service.runtime.variables import Variable, Variables
from tapewire_service.store.named_store import Key, Row
from tapewire_service.store.namespace_store import NamespaceStore
from tapewire_service.store.tokens import OWNER, Token

log = logging.getLogger(__name__)
MAX_JOBS = 1000
MAX_RUNNING = 16
_ROW_BYTES = 128 * 1024  # about the most that a cut writes for a job, beside its def and tensors


def _unnamed(plans: Sequence[Plan]) -> list[Variable]:
    return [*{x: None for plan in plans for x in plan.variables() if x.name is None}]


class _JobsInCut:
    """The jobs that one cut records. See `keeper.JobsInCut`."""

    def __init__(self, jobs: Sequence[Job], key_of: Callable[[Variable], str]) -> None:
        self._jobs, self._key_of = jobs, key_of
        plans = [plan for x in jobs if (plan := x.plan) is not None and x.outcome is None]
        self.held = {x: key_of(x) for x in _unnamed(plans)}
        self._progress: list[rows.Progress] = []

    def note(self) -> None:
        self._progress = [*map(rows.Progress.of, self._jobs)]

    def rows(self, old: Mapping[Key, Row]) -> dict[Key, Row]:
        return {key: row for x in self._progress for key, row in x.rows(old, self._key_of).items()}


class Jobs:
    """The jobs of one namespace, of which the oldest unfinished ones each have a thread.

    `submit`, `delete` and `clear` can block, so they are not for the event loop.
    """

    def __init__(
        self,
        variables: Variables,
        feeds: Feeds,
        account: MemoryAccount,
        functions: Registry,
        store: NamespaceStore,
        keeper: Keeper,
    ) -> None:
        self._variables, self._feeds, self._account = variables, feeds, account
        self._store, self._keeper = store, keeper
        self._around = Surroundings(functions, store, keeper, self._check)
        self._changing = threading.Lock()  # held while a name is made or deleted
        self._lock = threading.Lock()  # guards the two tables, and is never held for long
        self._named: dict[str, Job] = {}
        self._unfinished: dict[str, Job] = {}  # the oldest first
        self._arriving: Job | None = None  # one that cuts record, but that nobody can see yet
        self._keys = weakref.WeakKeyDictionary[Variable, str]()
        self._changes = 0
        self._stopping: str | None = None
        keeper.attach(self)

    def get(self, name: str) -> Job:
        if (job := self._named.get(name)) is None:
            raise NotFound(f"there is no job {quote(name)}")
        return job

    def all(self) -> list[Job]:
        return [job for _, job in sorted(self._named.copy().items())]

    def unfinished(self) -> list[Job]:
        return [*self._unfinished.copy().values()]

    def submit(self, request: Request, token: Token, context: TaskContext) -> Job:
        """Make a job. It and its first checkpoint are durable when this returns."""
        name, function, device = request.name, request.call.function, request.call.device
        plan = plan_of(request, context.account)
        ticket = Ticket(name, token, function.id, device.name, request.steps, time.time())
        job = Job(ticket, MetricLog(columns_of(function, request.metrics, device)), self._account)
        job.prepare(plan, self._feeds, job.account)
        with threads.holding(self._changing, context.check):
            self._check()
            if name in self._named:
                raise Conflict(f"the job {quote(name)} exists; delete it, or choose another name")
            if len(self._named) >= MAX_JOBS:
                raise ResourceExhausted(f"a namespace has at most {MAX_JOBS:,} jobs; delete some")
            self._keeper.admit(_disk_bytes([plan]))
            self._forget(name)  # a deletion that the disk refused may have left rows
            self._arriving = job
            try:
                self._keeper.cut_now(context.check)
                save_state(job, self._store, context.check)
            except BaseException:
                self._arriving = None
                with contextlib.suppress(Error):  # the next cut will remove its rows
                    self._forget(name)
                raise
            with self._lock:
                self._named[name] = self._unfinished[name] = job
                self._arriving = None
        self._start_queued()
        return job

    def cancel(self, job: Job, reason: str) -> None:
        """Ask a job to stop. It has done so once its `ended` settles."""
        job.cancel(reason)
        self._start_queued()

    def delete(self, name: str, check: Check) -> None:
        """Remove a job and its log, after cancelling it if need be. Its checkpoint stays."""
        job = self.get(name)
        self.cancel(job, "it was deleted")
        has_ended = threading.Event()
        job.ended.when_settled(has_ended.set)
        while not has_ended.wait(threads.POLL):
            check()
        job.ended.get()
        with threads.holding(self._changing, check):
            if self._named.get(name) is job:
                with self._lock:
                    del self._named[name]
                job.charges.clear()
                self._forget(name)

    def clear(self) -> None:
        for job in self.unfinished():
            job.cancel("an admin cleared its namespace")
        for job in self.all():
            with contextlib.suppress(NotFound):
                self.delete(job.name, self._check)

    def _forget(self, name: str) -> None:
        self._changes += 1
        self._keeper.forget_rows(partial(rows.belongs_to, name))

    def review(self, valid: Collection[Token]) -> None:
        """Do the periodic work: cancel the jobs of revoked tokens, and start any that may start."""
        for job in self.unfinished():
            if job.ticket.token not in valid and job.ticket.token != OWNER:
                job.cancel("its token is no longer valid")
            job.measure_rate()
            job.backlog.flush_soon()
        self._start_queued()

    def _start_queued(self) -> None:
        """Give threads to the oldest jobs within the limits, and to any that has only to end."""
        with self._lock:
            jobs = [] if self._stopping else [*self._unfinished.values()]
            running = Counter(x.ticket.token for x in jobs if x.has_thread)
            for job in jobs:
                token = job.ticket.token
                fits = running.total() < MAX_RUNNING and running[token] < token.limits.sessions
                if not job.has_thread and (fits or job.is_interrupted) and not job.ended.settled:
                    job.has_thread = True
                    running[token] += 1
                    threads.start(partial(self._run, job))

    def _run(self, job: Job) -> None:
        if not Runner(job, self._around).run():
            job.ended.settle(error=Unavailable(self._stopping or "the server has to restart"))
            job.has_thread = False
            return
        assert job.outcome is not None
        fields = {"token_name": job.ticket.token.name, "job": job.name}
        log.info("A job ended: %s", job.outcome.status, extra={"fields": fields})
        with self._lock:
            del self._unfinished[job.name]
            self._changes += 1
        job.end()
        self._start_queued()

    def _check(self) -> None:
        if self._stopping is not None:
            raise Unavailable(self._stopping)

    def stop(self, reason: str) -> None:
        """Halt every job where it is, so that the next server goes on with it."""
        self._stopping = reason
        for job in self.unfinished():
            job.interrupt(Unavailable(reason))

    def is_busy(self) -> bool:
        return any(x.has_thread for x in self.unfinished())

    # The rest is for the `Keeper`. See `keeper.KeptJobs`.

    def _plans(self) -> list[Plan]:
        return [plan for x in self.unfinished() if (plan := x.plan) is not None]

    def _key_of(self, variable: Variable) -> str:
        if variable not in self._keys:
            self._keys[variable] = secrets.token_hex(16)
        return self._keys[variable]

    def version(self) -> tuple[int, ...]:
        steps = sum(x.log.tail.step for x in self.unfinished())
        return self._changes, steps, sum(x.version for x in _unnamed(self._plans()))

    def disk_bytes(self) -> int:
        return _disk_bytes(self._plans())

    def begin_cut(self) -> _JobsInCut:
        with self._lock:
            jobs = [*self._named.values(), *filter(None, [self._arriving])]
        return _JobsInCut(jobs, self._key_of)

    def load(
        self,
        saved: Mapping[Key, Row],
        held: Mapping[str, Variable],
        device_for: Callable[[str], Device],
    ) -> None:
        self._keys.update({x: key for key, x in held.items()})
        reader = rows.Reader(saved, held, self._variables, self._feeds, self._account, device_for)
        jobs = [reader.job(name) for kind, name in saved if kind == "job"]
        for job in sorted(jobs, key=lambda x: x.ticket.submitted_at):
            self._named[job.name] = job
            if job.outcome is None:
                self._unfinished[job.name] = job


def _disk_bytes(plans: Sequence[Plan]) -> int:
    """Return the most room that writing these jobs again would take, beside named variables."""
    rest = sum(2 * x.text_bytes() + _ROW_BYTES for x in plans)
    return sum(x.nbytes for x in _unnamed(plans)) + rest
