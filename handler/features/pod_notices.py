"""Tells a pod, in annotations that the Downward API can show, why and when it will be stopped."""

import asyncio
import math
from collections.abc import Callable, Iterator
from functools import partial

import structlog

from handler.core.drain import DrainState
from handler.core.eviction import Delays
from handler.core.node import Node
from handler.core.pod import YES, Pod
from handler.core.pod_state import PodState
from handler.core.times import read_timestamp, write_time
from handler.kube.client import KubeError, Pool
from handler.kube.pods import list_pods
from handler.kube.removal import pod_path
from handler.runtime.retry import Retry
from handler.termination.context import DrainContext
from handler.termination.steps import Feature, Observer, Step

log = structlog.get_logger()

CAUSE, STOP_AT = "spot-handler/cause", "spot-handler/stop-at"
# A pod that has not been told to stop after this long is being held.
_HELD_AFTER = 1.0
# The stop time is written this much early, so that small moves need no write.
_EARLY = 2.0
_LATER_BY = 10.0


def install(context: DrainContext) -> Iterator[Feature]:
    if context.settings.keep_serving:
        withdrawal = Withdrawal(context)
        step = partial(PodNotices, context=context)
        yield Feature("pod notices", step, observer=withdrawal, leader_job=withdrawal.lead)


async def _annotate(context: DrainContext, pod: Pod, cause: str | None, at: float) -> None:
    annotations = {CAUSE: cause, STOP_AT: write_time(int(at)) if at < math.inf else None}
    # The uid keeps it from a namesake.
    body = {"metadata": {"uid": pod.uid, "annotations": annotations}}
    path = pod_path(pod.namespace, pod.name)
    try:
        await context.kube.request("PATCH", path, body=body, pool=Pool.EVENT, optional=True)
    except KubeError as error:
        if error.denied_by_admission:
            # That is said of this pod alone, and would be said again.
            log.info("may not annotate pods", node=pod.node, pod=pod.path, error=str(error))
        elif error.status not in {404, 409, 422}:
            raise


class PodNotices(Step):
    def __init__(self, state: DrainState, wake: Callable[[], None], context: DrainContext) -> None:
        super().__init__(state, wake)
        self._context, self._began = context, context.clock.now()
        self._changed = asyncio.Event()
        self._written: dict[str, tuple[str, float]] = {}

    def reconcile(self) -> Delays:
        self._changed.set()
        return Delays()

    async def run(self) -> None:
        context, retry = self._context, Retry("cannot annotate a pod", 1, 30)
        while True:
            await context.clock.wait(self._changed, context.clock.now() + _HELD_AFTER)
            try:
                for each in sorted(self.state.remaining, key=_asks, reverse=True):
                    if news := self._news(each):
                        await _annotate(context, each.entry.pod, *news)
                        self._written[each.entry.pod.uid] = news
            except KubeError as error:
                if error.status == 403:
                    log.info("may not annotate pods", node=self.state.node.name, error=str(error))
                    return
                await retry.pause(error)

    def _news(self, each: PodState) -> tuple[str, float] | None:
        context, pod, now = self._context, each.entry.pod, self._context.clock.now()
        held = each.told_at is None and not each.agent and now >= self._began + _HELD_AFTER
        wanted = _asks(each) or (held and not context.evictor.busy)
        if not wanted or each.wait is None or pod.ended or context.paused():
            return None
        stored = pod.wishes.get("cause"), read_timestamp(pod.wishes.get("stop-at")) or math.inf
        cause, written = self._written.get(pod.uid, stored)
        at = self.state.stops_at(each, now)
        # A pod that has been told knows, and the kubelet refreshes its files no more.
        if cause == self.state.demand.cause and (
            each.told_at is not None or written <= max(at, now) <= written + _LATER_BY
        ):
            return None
        return self.state.demand.cause, max(at - _EARLY, now)


def _asks(each: PodState) -> bool:
    return each.entry.pod.wishes.get("notify") in YES


class Withdrawal(Observer):
    """Takes the annotations off the pods of a node that stays after all."""

    def __init__(self, context: DrainContext) -> None:
        self._context = context
        self._nodes: asyncio.Queue[str] = asyncio.Queue()

    def undone(self, node: Node) -> None:
        self._nodes.put_nowait(node.name)

    async def lead(self) -> None:
        while name := await self._nodes.get():
            retry = Retry("cannot annotate a pod", 1, 30, node=name)
            await retry.call(partial(self._withdraw, name), KubeError)

    async def _withdraw(self, name: str) -> None:
        for pod in (await list_pods(self._context.kube, name))[0]:
            node = self._context.nodes.named(name)
            if "cause" in pod.wishes and node and node.record.started is None:
                try:
                    await _annotate(self._context, pod, None, math.inf)
                except KubeError as error:
                    if error.status != 403:
                        raise
