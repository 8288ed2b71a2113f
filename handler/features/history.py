"""Keeps each termination's NodeTermination up to date, and removes the old ones."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import structlog

from handler.core.history import Termination
from handler.core.impact import TerminationImpact
from handler.kube.client import KubeError
from handler.kube.history import NodeTerminations, Stored
from handler.runtime.retry import Retry
from handler.telemetry import metrics
from handler.termination.context import DrainContext

log = structlog.get_logger()

_BETWEEN_WRITES = 0.1
# What is unwritten when a leader dies is lost, so the writes must keep up with many drains.
_WRITERS = 4
_PRUNE_EVERY = 3600.0
# A missing right or definition, or a policy: a retry would get the same answer.
_REFUSALS = frozenset({400, 403, 404, 413, 422})
_MOST_WAITING = 5000
_RECENT, _MOST_RECENT = 2 * 3600.0, 200


@dataclass(eq=False)
class Followed:
    impact: TerminationImpact
    # An earlier leader may have acted on it, and what that leader wrote has yet to be read.
    inherited: bool = False
    version: str = ""
    # What was last written of it, in short.
    written: object = None
    announced: str = ""
    # When its drain ended, on this leader.
    drained_at: float = 0
    # There is something of it that has not been reported.
    news: bool = False
    # A reopened drain is followed anew, under the same name.
    serial: int = field(default_factory=count().__next__)

    def take(self, stored: Stored | None) -> None:
        if self.inherited and stored and stored.status:
            self.impact.take_stored(stored.status)
            self.version, self.news = stored.version, self.news or not stored.status.impact
        self.inherited = False


class History:
    def __init__(self, context: DrainContext) -> None:
        self._context, self._settings = context, context.settings
        self._store = NodeTerminations(context.kube, context.settings.namespace)
        self._waiting: dict[Followed, None] = {}
        self._in_flight: set[Followed] = set()
        self._wake, self._too_many = asyncio.Event(), asyncio.Event()
        self._count, self._refusal = 0, 0

    def save(self, followed: Followed) -> None:
        if self._settings.history and len(self._waiting) < _MOST_WAITING:
            self._waiting[followed] = None
            self._wake.set()

    async def unfinished(self) -> list[Stored] | None:
        """None if there is no history to be had."""
        if not self._settings.history:
            return None
        try:
            retry = Retry("cannot read the history", 0.25, 2)
            return await retry.call(self._store.followed, KubeError, unless=_is_refusal)
        except KubeError as error:
            self._refused(error)
            return None

    async def recent(self) -> AsyncIterator[Termination]:
        """The newest first, for as long as the API server answers."""
        context = self._context
        with suppress(KubeError):
            await context.storm.passed(context.evictor)
            for began, name in reversed((await self._store.ages())[-_MOST_RECENT:]):
                await context.storm.passed(context.evictor)
                if began < context.clock.now() - _RECENT:
                    return
                if (stored := await self._store.read(name)) and stored.status:
                    yield stored.status

    async def read(self, name: str) -> Stored | None:
        for each in (*self._waiting, *self._in_flight):
            # In a storm, a later notice can come before the first drain's report is written.
            if not each.inherited and each.impact.status.object_name == name:
                return Stored(each.version, each.impact.report(self._context.clock.now()))
        try:
            return await self._store.read(name) if self._settings.history else None
        except KubeError as error:
            if not _is_refusal(error):
                raise
            return None

    async def inherit(self, followed: Followed) -> None:
        followed.take(await self.read(followed.impact.status.object_name))

    async def has(self, name: str, verdict_at: float) -> bool:
        """Whether it is there with that verdict. A later notice may have reopened the drain."""
        retry = Retry("cannot read the history", 0.25, 2)
        stored = await retry.call(lambda: self.read(name), KubeError)
        return bool(
            stored and (not stored.status or (stored.status.verdict_at or 0) > verdict_at - 1)
        )

    async def write(self) -> None:
        retry = Retry("cannot write the history", 0.25, 2)
        try:
            while await self._wake.wait():
                self._wake.clear()
                due = iter(self._due())
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(_WRITERS):
                        tasks.create_task(self._write_each(due, retry), name="write the history")
                await asyncio.sleep(_BETWEEN_WRITES)
        except asyncio.CancelledError:
            await self._flush()
            raise

    def _due(self) -> list[Followed]:
        """Drops a report that a later one of its name replaces, which it could land on top of."""
        newest: dict[str, Followed] = {}
        for each in [each for each in self._waiting if not each.inherited]:
            other = newest.setdefault(name := each.impact.status.object_name, each)
            if other is not each:
                older, newest[name] = sorted((other, each), key=lambda one: one.serial)
                del self._waiting[older]
        return list(newest.values())

    async def _write_each(self, due: Iterator[Followed], retry: Retry) -> None:
        for followed in due:
            await self._context.storm.passed(self._context.evictor)
            self._in_flight.add(followed)
            try:
                await self._write(followed)
                retry.succeeded()
            except KubeError as error:
                self.save(followed)
                await retry.pause(error, quiet=error.status == 409)
            finally:
                self._in_flight.discard(followed)

    async def _flush(self) -> None:
        """What a leader that hands over has not written, the next may never learn."""
        due = self._due()
        try:
            with suppress(KubeError, TimeoutError):
                async with asyncio.timeout(0.5):
                    while due:
                        await self._write(due[0])
                        del due[0]
        finally:
            # Before Python 3.11.3, a timeout in a cancelled task raises CancelledError.
            metrics.HISTORY_FAILURES.inc(bool(due))
            self._waiting.clear()

    async def _write(self, followed: Followed) -> None:
        status = followed.impact.report(self._context.clock.now())
        self._waiting.pop(followed, None)
        try:
            created, followed.version = (
                not followed.version,
                await self._store.write(status, followed.version),
            )
        except asyncio.CancelledError:
            self.save(followed)
            raise
        except KubeError as error:
            if error.status == 409 or (error.status == 404 and followed.version):
                # A frozen leader must not write over its successor.
                stored = await self._store.read(status.object_name)
                followed.version = stored.version if stored else ""
                if not self._context.leading():
                    return
            elif _is_refusal(error):
                metrics.HISTORY_FAILURES.inc()
                self._refused(error)
                return
            raise
        self._count, self._refusal = self._count + created, 0
        if self._count > self._settings.history_limit:
            self._too_many.set()

    def _refused(self, error: KubeError) -> None:
        if error.status != self._refusal:
            self._refusal = error.status
            # The image alone is a valid way to run, and has neither the definition nor the right.
            tell = log.info if error.status in {403, 404} else log.warning
            tell("no history is kept", error=str(error), fix="run spot-handler doctor")

    async def prune(self) -> None:
        context, settings = self._context, self._settings
        while settings.history:
            try:
                await context.storm.passed(context.evictor)
                # A probe that may be refused without counting as an error.
                await self._store.followed()
                ages = await self._store.ages()
                oldest = context.clock.now() - settings.history_days * 86400
                surplus = len(ages) - settings.history_limit
                old = [name for n, (at, name) in enumerate(ages) if n < surplus or at < oldest]
                self._count = len(ages) - len(old)
                for name in old:
                    await context.storm.passed(context.evictor)
                    await self._store.delete(name)
                rest = _PRUNE_EVERY
            except KubeError as error:
                rest = _PRUNE_EVERY if _is_refusal(error) else 60
            await asyncio.sleep(1)
            await context.clock.wait(self._too_many, context.clock.now() + rest)


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, KubeError) and (error.status in _REFUSALS or error.denied_by_admission)
