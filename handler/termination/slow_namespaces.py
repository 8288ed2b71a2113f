"""Keeps a namespace whose admission is slow from delaying the others, or its own pods' SIGTERM.

Its requests get slots of their own, and its pods' plans are moved forward by the time that those
take. A webhook on deletes is not called for evictions, so a dry run finds out what a delete takes.
"""

import asyncio
import math
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager

import structlog

from handler.core.eviction import Verb
from handler.core.plan import Latency
from handler.core.pod import Pod
from handler.kube import removal
from handler.kube.client import KubeClient, KubeError
from handler.kube.throttle import PROMPT
from handler.runtime.clock import monotonic
from handler.runtime.semaphore import FairSemaphore, PrioritySemaphore

log = structlog.get_logger()

# Each request that hangs holds one of the seats of our priority level, about 100 by default.
_EVICTIONS_SHARE = 2 / 3
# Longer than a write can take, so that a namespace stays slow between two answers.
_STAYS_SLOW = 40.0
_REHEARSE_EVERY, _REHEARSALS_AT_ONCE = 20.0, 16
_REMEMBERED = 90.0
_FLOWS_FOR = 5.0


class SlowNamespaces:
    def __init__(self, kube: KubeClient, concurrency: int) -> None:
        self._kube = kube
        self._widths = max(1, int(concurrency * _EVICTIONS_SHARE)), concurrency
        # Fair, since one late answer is enough to put a namespace among those that hang.
        self._evictions, self._overrides = map(FairSemaphore, self._widths)
        # By namespace, and whether it is for deletes: when a request was last overdue.
        self._overdue: dict[tuple[str, bool], float] = {}
        # By namespace: the seconds that the last one took, if it was slow, and when that was.
        self._eviction: dict[str, tuple[float, float]] = {}
        self._delete: dict[str, tuple[float, float]] = {}
        # By namespace: when an eviction was last granted promptly.
        self._prompt: dict[str, float] = {}
        # By namespace that has had a dry run lately: the last pod that was seen waiting.
        self._rehearsed: dict[str, Pod] = {}
        self._to_rehearse: asyncio.Queue[Pod] = asyncio.Queue()

    @property
    def idle(self) -> bool:
        return self._evictions.idle and self._overrides.idle

    def holds(self, namespace: str, verb: Verb) -> bool:
        """Whether such a request is to use the slots that are set aside."""
        last = self._overdue.get((namespace, verb is Verb.DELETE))
        known = verb is Verb.DELETE and self.delete_takes(namespace)
        return bool(known) or (last is not None and monotonic() < last + _STAYS_SLOW)

    def mark(self, namespace: str, verb: Verb) -> None:
        if not self.holds(namespace, verb):
            now = monotonic()
            self._overdue = {k: at for k, at in self._overdue.items() if now < at + _STAYS_SLOW}
        self._overdue[namespace, verb is Verb.DELETE] = monotonic()

    def turn(self, namespace: str, verb: Verb, urgency: float) -> AbstractAsyncContextManager[None]:
        return (self._evictions if verb is Verb.EVICT else self._overrides).turn(namespace, urgency)

    def evicted_in(self, namespace: str, seconds: float) -> None:
        """`seconds` is 0 for a prompt one."""
        _note(self._eviction, namespace, seconds, "evictions")
        if not seconds:
            if namespace not in self._prompt:
                self._prompt = {each: at for each, at in self._prompt.items() if self.flows(each)}
            self._prompt[namespace] = monotonic()

    @property
    def any_flows(self) -> bool:
        return any(map(self.flows, self._prompt))

    def flows(self, namespace: str) -> bool:
        """Whether its evictions get through, so that a late answer was only a busy server's."""
        return monotonic() < self._prompt.get(namespace, -math.inf) + _FLOWS_FOR

    def eviction_takes(self, namespace: str) -> float:
        return _recent(self._eviction, namespace)

    def delete_takes(self, namespace: str) -> float:
        return _recent(self._delete, namespace)

    def latencies(self, waiting: Mapping[str, int]) -> dict[str, Latency]:
        """`waiting` counts the pods that are yet to be told, by namespace."""
        if not (self._eviction or self._delete):
            return {}
        evictions, deletes = (
            math.ceil(sum(waiting.get(namespace, 0) for namespace in slow) / width)
            for slow, width in zip((self._eviction, self._delete), self._widths, strict=True)
        )
        return {
            namespace: Latency(
                self.eviction_takes(namespace) * evictions,
                self.delete_takes(namespace) * deletes,
                self.delete_takes(namespace),
            )
            for namespace in (*self._eviction, *self._delete)
        }

    def expect_delete(self, pod: Pod) -> None:
        if pod.namespace not in self._rehearsed:
            self._to_rehearse.put_nowait(pod)
        self._rehearsed[pod.namespace] = pod

    async def rehearse(self) -> None:
        """The leader's job."""
        self._rehearsed, self._to_rehearse = {}, asyncio.Queue()
        turns = PrioritySemaphore(lambda: _REHEARSALS_AT_ONCE)

        async def one(pod: Pod) -> None:
            async with turns.turn(patience=lambda: PROMPT):
                if (seconds := await self._measure(pod)) is not None:
                    _note(self._delete, pod.namespace, seconds, "deletes")
            await asyncio.sleep(_REHEARSE_EVERY)
            del self._rehearsed[pod.namespace]

        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(one(await self._to_rehearse.get()), name="rehearse a delete")

    async def _measure(self, pod: Pod) -> float | None:
        """The seconds that a delete takes: 0 if it is prompt, and None if nothing was learnt."""
        began = monotonic()
        admitted = await self._reached_admission(pod)
        if (took := monotonic() - began) <= PROMPT:
            return 0 if admitted else None
        # One slow answer may be the network's, and must not cost a budget its time. But the pod
        # may have been told to stop meanwhile, and then its delete is answered without a webhook.
        for each in {each.uid: each for each in (pod, self._rehearsed[pod.namespace])}.values():
            try:
                async with asyncio.timeout(PROMPT):
                    again = await self._reached_admission(each)
            except TimeoutError:
                return took if admitted else None
        return 0 if again else None

    async def _reached_admission(self, pod: Pod) -> bool:
        try:
            await removal.rehearse_delete(self._kube, pod)
        except KubeError as error:
            # With 404 or 409, the pod has gone.
            return error.denied_by_admission or error.status not in {0, 404, 409, 429}
        return True


def _recent(times: Mapping[str, tuple[float, float]], namespace: str) -> float:
    seconds, at = times.get(namespace, (0, 0))
    return seconds if seconds and monotonic() < at + _REMEMBERED else 0


def _note(times: dict[str, tuple[float, float]], namespace: str, seconds: float, of: str) -> None:
    if seconds and not _recent(times, namespace):
        log.warning("the API server is slow", namespace=namespace, of=of, seconds=round(seconds, 1))
    if seconds:
        times[namespace] = seconds, monotonic()
    elif times:
        for each in [namespace, *(other for other in times if not _recent(times, other))]:
            times.pop(each, None)
