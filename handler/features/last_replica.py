"""Keeps the last serving replica of a workload running until another serves from a safe node.

It is for the workloads that no surge covers, such as a StatefulSet with no budget.
"""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial

import structlog

from handler.core.drain import DrainState
from handler.core.eviction import Delays
from handler.core.pod import Pod
from handler.core.pod_state import PodState
from handler.core.surge import SETTLE, is_last_replica
from handler.core.verdict import Reason
from handler.features.replicas import Replicas
from handler.termination.context import DrainContext
from handler.termination.steps import Feature, Step

log = structlog.get_logger()

_LOOK_EVERY = 1.0
# A list may be this much behind our own evictions, or miss a pod that is being made again.
_REMEMBERED = 60.0


def install(context: DrainContext, replicas: Replicas) -> Iterator[Feature]:
    if context.settings.keep_serving:
        step = partial(LastReplica, context=context, replicas=replicas, leaving={})
        yield Feature("last replica", step)


class LastReplica(Step):
    def __init__(
        self,
        state: DrainState,
        wake: Callable[[], None],
        context: DrainContext,
        replicas: Replicas,
        leaving: dict[tuple[str, str], dict[str, float]],
    ) -> None:
        """`leaving` has, by workload and uid, when any drain let a pod go."""
        super().__init__(state, wake)
        self._clock, self._replicas, self._leaving = context.clock, replicas, leaving
        self._held: list[PodState] = []
        self._let_go: set[str] = set()
        # By uid, since when another replica has served; None while none does.
        self._relieved: dict[str, float | None] = {}
        self._changed = asyncio.Event()

    def reconcile(self) -> Delays:
        advisory = self.state.demand.advisory
        self._held = [
            each
            for each in self.state.awaiting(Reason.LAST_REPLICA, self._clock.now())
            if not (each.serves_elsewhere or each.entry.pod.completes)
            # Its budget says how many may go, and knows which count.
            if (advisory or not each.entry.budgets) and each.entry.pod.uid not in self._let_go
        ]
        if self._held:
            self._changed.set()
        return Delays(frozenset(s.entry.pod.uid for s in self._held), reason=Reason.LAST_REPLICA)

    async def run(self) -> None:
        while True:
            await self._clock.wait(self._changed, self._clock.now() + _LOOK_EVERY)
            # Only a pod that nothing else delays. A StatefulSet's first pod goes last.
            due = [
                s.entry.pod for s in self._held if s.wait and s.wait.reason == Reason.LAST_REPLICA
            ]
            for pod in sorted(due, key=lambda pod: (len(pod.name), pod.name), reverse=True):
                if self._may_go(pod, await self._replicas.others(pod)):
                    self._stop_holding(pod)

    def _stop_holding(self, pod: Pod) -> None:
        self._let_go.add(pod.uid)
        if selector := pod.replica_selector:
            self._leaving.setdefault((pod.namespace, selector), {})[pod.uid] = self._clock.now()
        self.wake()

    def _may_go(self, pod: Pod, others: list[Pod]) -> bool:
        now, key = self._clock.now(), (pod.namespace, pod.replica_selector)
        for stale in [k for k, at in self._leaving.items() if max(at.values()) < now - _REMEMBERED]:
            del self._leaving[stale]
        leaving = self._leaving.get(key, {}).keys() - {pod.uid}
        if self._replicas.serve_elsewhere(pod, others):
            since = self._relieved[pod.uid] = self._relieved.get(pod.uid, now - SETTLE) or now
            return now >= since + SETTLE
        new, self._relieved[pod.uid] = pod.uid not in self._relieved, None
        if is_last_replica(others, leaving, advisory=self.state.demand.advisory):
            if new:
                log.info("keeping the last replica", node=pod.node, pod=pod.path)
            return False
        return True
