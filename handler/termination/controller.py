"""The leader's work: one task for each Node with a record, which keeps it up to date and drains."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import structlog

from handler.core.admission import awaits_turn, turns
from handler.core.demand import AUTOSCALER_TAINTS, demand_of, last_demand, needs_drain, next_change
from handler.core.node import Node
from handler.core.notice import Cause
from handler.core.record_format import NewerRecordError
from handler.kube.client import KubeError
from handler.kube.nodes import NodeGoneError
from handler.runtime.jobs import guard
from handler.runtime.retry import Retry
from handler.telemetry import metrics
from handler.termination.context import DrainContext
from handler.termination.drain import Drain, tell
from handler.termination.steps import Feature

log = structlog.get_logger()

_TICK = 0.5
_AFTER_A_FAULT = 5.0


@dataclass
class _NodeWorker:
    node: Node
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    drain: Drain | None = None


class Controller:
    def __init__(self, context: DrainContext, features: Sequence[Feature]) -> None:
        self._context = context
        self._features = features
        self._workers: dict[str, _NodeWorker] = {}
        self._tick = asyncio.Event()
        # Counted at each scrape, since a count looks at every pod of a storm.
        for cause in Cause:
            metrics.ACTIVE.labels(cause).set_function(partial(self._active, cause))
        metrics.PODS_BLOCKED.set_function(lambda: len(self._blocks()))
        metrics.LONGEST_BLOCK.set_function(lambda: max(self._blocks(), default=0))

    @property
    def drains(self) -> list[Drain]:
        return [worker.drain for worker in self._workers.values() if worker.drain]

    async def lead(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                with self._context.nodes.listening(lambda old, new: self._changed(tasks, old, new)):
                    await self._resync()
        finally:
            self._workers.clear()

    def _changed(self, tasks: asyncio.TaskGroup, old: Node | None, new: Node | None) -> None:
        node = new or old
        if node is None:
            return
        if new and new.record.started and not (old and old.record.started):
            self._context.storm.marked()
        if old and new and old.record.started and not (new.record.started or new.record_problem):
            tell(self._features, lambda observer: observer.undone(old))
        if worker := self._workers.get(node.uid):
            worker.node = node
            worker.wake.set()
            if worker.drain:
                worker.drain.wake()
        elif new and self._context.nodes.is_ours(new) and self._has_work(new):
            self._workers[new.uid] = worker = _NodeWorker(new)
            tasks.create_task(self._run_node(worker), name=f"node {new.name}")
        if new and (Cause.REBALANCE in new.record.notices or new.record.queued):
            self._tick.set()

    def _has_work(self, node: Node) -> bool:
        followed = self._context.policy.follow_autoscalers and any(
            node.has_taint(key) for key in AUTOSCALER_TAINTS
        )
        newer = isinstance(node.record_problem, NewerRecordError)
        return not node.record.empty or (followed and not newer)

    async def _run_node(self, worker: _NodeWorker) -> None:
        context, retry = self._context, Retry("cannot update the Node", node=worker.node.name)
        async with asyncio.TaskGroup() as tasks:
            while worker.drain or (
                context.nodes.latest(worker.node) and self._has_work(worker.node)
            ):
                worker.wake.clear()
                retry_at = await self._reconcile(worker.node, retry)
                now = context.clock.now()
                node = context.nodes.latest(worker.node)
                if node and worker.drain is None and needs_drain(node, context.policy, now):
                    demand = demand_of(node, node.record, context.policy, now) or last_demand(node)
                    worker.drain = Drain(context, self._features, node, demand)
                    tasks.create_task(self._drain(worker, worker.drain), name=f"drain {node.name}")
                elif worker.drain:
                    worker.drain.wake()
                change_at = next_change(worker.node.record, context.policy, now) or math.inf
                await context.clock.wait(worker.wake, min(change_at, retry_at))
            del self._workers[worker.node.uid]

    async def _reconcile(self, node: Node, retry: Retry) -> float:
        """Makes the record and the marks current. Gives the time to try again, if it failed."""
        try:
            if self._context.nodes.latest(node):
                await self._context.nodes.update(node)
        except (NodeGoneError, NewerRecordError):
            pass
        except Exception as error:  # noqa: BLE001 - one Node must not stop the others
            return self._context.clock.now() + retry.delay(error)
        retry.succeeded()
        return math.inf

    async def _drain(self, worker: _NodeWorker, drain: Drain) -> None:
        rest = _AFTER_A_FAULT
        with guard("drain", "the drain failed, and will start again", node=worker.node.name):
            try:
                await drain.run()
                rest = 0
            except* (NodeGoneError, NewerRecordError):
                # The watch is about to tell the same.
                rest = _TICK
        await asyncio.sleep(rest)
        worker.drain = None
        worker.wake.set()

    async def _resync(self) -> None:
        was_paused = False
        while True:
            if (paused := self._context.paused()) != was_paused:
                log.warning("evictions are paused" if paused else "evictions go on")
                for drain in self.drains:
                    drain.wake()
            was_paused = paused
            if not paused:
                await self._admit()
            # A storm of recommendations must not make this a busy loop.
            await asyncio.sleep(_TICK / 10)
            await self._context.clock.wait(self._tick, self._context.clock.now() + _TICK)

    async def _admit(self) -> None:
        nodes, policy, now = self._context.nodes, self._context.policy, self._context.clock.now()
        if not any(awaits_turn(w.node.record, policy, now) for w in self._workers.values()):
            return
        for node, admit in turns([node for node in nodes if nodes.is_ours(node)], policy, now):
            try:
                await nodes.update(node, admit)
            except (KubeError, NodeGoneError, NewerRecordError) as error:
                log.warning("cannot act on a recommendation", node=node.name, error=str(error))
                await asyncio.sleep(_TICK)

    def _active(self, cause: Cause) -> int:
        return sum(drain.state.demand.cause is cause for drain in self.drains)

    def _blocks(self) -> list[float]:
        """For each pod whose eviction is being refused, for how long it has been."""
        pods, now = (p for d in self.drains for p in d.state.remaining), self._context.clock.now()
        return [now - pod.failure.since for pod in pods if pod.failure and pod.failure.refused]
