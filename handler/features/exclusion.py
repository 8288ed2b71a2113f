"""Keeps a node in load balancers while it runs the last reachable replica of a workload."""

import asyncio
import math
from collections.abc import Callable, Iterator
from functools import partial

from handler.core.agents import is_agent
from handler.core.drain import DrainState
from handler.core.eviction import Delays
from handler.core.pod import Pod, refusing
from handler.core.verdict import Reason
from handler.features.replicas import Replicas
from handler.termination.context import DrainContext
from handler.termination.steps import Feature, Step

_LOOK_EVERY = 1.0
# The load balancers need this long to let go of the node before it loses its power.
_LEAVE_BEFORE = 30.0


def install(context: DrainContext, replicas: Replicas) -> Iterator[Feature]:
    if context.settings.exclude_from_load_balancers or context.settings.deregister:
        yield Feature("exclusion", partial(Exclusion, context=context, replicas=replicas))


class Exclusion(Step):
    def __init__(
        self, state: DrainState, wake: Callable[[], None], context: DrainContext, replicas: Replicas
    ) -> None:
        super().__init__(state, wake)
        self._context, self._replicas = context, replicas
        self._served_elsewhere: set[str] = set()
        # Unless a step waits for it, the write of the label can follow a storm's evictions.
        awaited = context.settings.load_balancer_lead or context.settings.deregister
        self._put_off = not awaited and context.storm.has_begun

    def reconcile(self) -> Delays:
        stays = self.state.in_balancers and (self._put_off or any(self._may_be_last(all_=True)))
        return Delays(in_balancers=stays)

    def _may_be_last(self, *, all_: bool) -> Iterator[Pod]:
        """The pods that we keep running. With `all_`, also those whose eviction is under way."""
        drain, pods = self.state, [pod for pod, _ in self.state.plan.kept if not is_agent(pod)]
        for each in drain.remaining:
            reason, entry = each.wait.reason if each.wait else Reason.EVICTING, each.entry
            led = reason == Reason.LOAD_BALANCERS and not refusing(entry.pod, entry.budgets)
            if each.told_at is None and not (each.agent or led):
                pods += [entry.pod] if all_ or reason != Reason.EVICTING else []
        serving = (pod for pod in pods if pod.ready and drain.node.ready and not pod.ended)
        return (pod for pod in serving if pod.uid not in self._served_elsewhere)

    async def run(self) -> None:
        context = self._context
        # Most pods have gone within a moment, and need no look. A lead wants the label at once.
        await asyncio.sleep(0 if context.settings.load_balancer_lead else _LOOK_EVERY)
        if self._put_off:
            left = (self.state.demand.deadline or math.inf) - context.clock.now()
            await context.storm.passed(context.evictor, _LOOK_EVERY, most=left - _LEAVE_BEFORE)
            self._put_off = False
        while self.state.in_balancers:
            for pod in list(self._may_be_last(all_=False)):
                if not self._replicas.serve_elsewhere(pod, await self._replicas.others(pod)):
                    break
                self._served_elsewhere.add(pod.uid)
            if not self.reconcile().in_balancers:
                self.wake()
            await asyncio.sleep(_LOOK_EVERY)
