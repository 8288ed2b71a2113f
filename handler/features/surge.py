"""The step that starts a pod's successor, and holds the pod until that one is Ready."""

import asyncio
import math
from collections.abc import Callable, Iterator
from functools import partial

import structlog

from handler.core.deployment import DeploymentPods, Release, is_released, may_have_deployment
from handler.core.drain import DrainState
from handler.core.eviction import Delays
from handler.core.plan import Entry, Role
from handler.core.pod import Pod
from handler.core.pod_state import PodState
from handler.core.surge import (
    argo_cd_annotations,
    asks_for_surge,
    is_replaced,
    is_safe,
    is_unwanted,
    refuses_surge,
    release_patch,
    rule_on_surge,
)
from handler.core.verdict import Finding, Reason
from handler.features.released_pods import ReleasedPodSweeper
from handler.kube.client import KubeError
from handler.kube.deployments import Deployments, Followed
from handler.runtime.retry import Retry
from handler.telemetry import metrics
from handler.termination.context import DrainContext
from handler.termination.steps import Feature, Step

log = structlog.get_logger()

# Time and other nodes' marks change the answers too, and wake no one.
_TICK = 0.5
_LAST_LOOK = 3.0
# How often a pod that needs no successor, but still waits, is ruled on again in any case.
_RULING_HOLDS = 5.0
# A missing right, or an admission policy: a retry would get the same answer.
_FINAL = frozenset({400, 403, 422})


def install(context: DrainContext) -> Iterator[Feature]:
    if not context.settings.surges:
        yield Feature("surge", step=SurgeIsOff)
        return
    settings = context.settings
    deployments = Deployments(
        context.kube, settings.placeholder_namespace * settings.uses_placeholders
    )
    yield Feature(
        "surge",
        step=partial(Surge, context=context, deployments=deployments),
        job=deployments.run,
        leader_job=ReleasedPodSweeper(context, deployments).lead,
    )


class _SurgedPod:
    """One pod, from the start of the drain until it has been told to stop."""

    def __init__(self, entry: Entry, since: float) -> None:
        self.entry = entry
        self.since = since
        self.changed = asyncio.Event()
        self.held = True
        self.release: Release | None = None
        # Why it goes without the successor that it should have.
        self.refusal = ""
        self.replaced = False
        # While it needs no successor: whether that still holds, and the signal that it may not.
        self.needs_none: Callable[[], bool] | None = None
        self.doubted = asyncio.Event()
        self.closed = False


class Surge(Step):
    def __init__(
        self,
        state: DrainState,
        wake: Callable[[], None],
        context: DrainContext,
        deployments: Deployments,
    ) -> None:
        super().__init__(state, wake)
        self._context = context
        self._deployments = deployments
        self._warned: set[int] = set()
        self._pods: dict[str, _SurgedPod] = {}
        self._new: asyncio.Queue[_SurgedPod] = asyncio.Queue()

    def _waits(self, since: float) -> bool:
        """Whether a wait for a successor that began then goes on."""
        settings, drain = self._context.settings, self.state
        if settings.keep_serving:
            # A recommendation never takes a workload down.
            since = math.inf if drain.demand.advisory else max(since, drain.ordered_at)
        return self._context.clock.now() < since + settings.surge_wait

    def reconcile(self) -> Delays:
        pods, looking = set(), False
        for entry in self.state.plan.entries:
            surged = self._pods.get(entry.pod.uid) or self._open(entry)
            if surged is None or surged.closed:
                continue
            surged.entry = entry
            if self._told(surged):
                surged.changed.set()
                surged.doubted.set()
                looking = looking or surged.release is not None
            elif surged.held and self.state.node.ready:
                pods.add(entry.pod.uid)
        # The verdict waits for the last look, which tells whether the successor came in time.
        return Delays(frozenset(pods), looking, Reason.SURGE)

    def _open(self, entry: Entry) -> _SurgedPod | None:
        pod = entry.pod
        if pod.ended or not entry.ours or entry.role is Role.AGENT:
            return None
        if not is_released(pod) and (refuses_surge(pod) or self.state.told(pod.uid)):
            return None
        if not may_have_deployment(pod) and not asks_for_surge(pod):
            return None
        surged = self._pods[pod.uid] = _SurgedPod(entry, self._context.clock.now())
        if may_have_deployment(pod):
            self._new.put_nowait(surged)
        else:
            self._refuse(surged, "it is not a Deployment's")
            self._close(surged)
        return surged

    def _told(self, surged: _SurgedPod) -> bool:
        return surged.entry.pod.ended or self.state.told(surged.entry.pod.uid)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._check_rulings(), name="check surge rulings")
            while surged := await self._new.get():
                tasks.create_task(self._run_pod(surged), name=f"surge {surged.entry.pod.path}")

    async def _check_rulings(self) -> None:
        """In a storm, a timer and a read for each pod that needs nothing would slow evictions."""
        while True:
            await asyncio.sleep(_TICK)
            for surged in self._pods.values():
                if surged.needs_none and not surged.needs_none():
                    surged.doubted.set()

    async def _run_pod(self, surged: _SurgedPod) -> None:
        retry = Retry("cannot surge", pod=surged.entry.pod.path)
        while not surged.closed:
            try:
                await self._follow(surged)
            except KubeError as error:
                if error.status in _FINAL:
                    self._refuse(surged, str(error), quiet=error.status in self._warned)
                    self._warned.add(error.status)
                elif not self._told(surged) and self._waits(surged.since):
                    await retry.pause(error, quiet=error.status in {404, 409})
                    continue
            self._close(surged)
        self.wake()

    async def _follow(self, surged: _SurgedPod) -> None:
        clock = self._context.clock
        if surged.release is None and is_released(surged.entry.pod):
            replica = await self._deployments.read_replica(surged.entry.pod)
            surged.release = replica.release if replica else None
        if surged.release is None and surged.entry.pod.owner is None:
            return
        async with self._deployments.follow(
            surged.entry.pod, surged.release, surged.changed
        ) as followed:
            while not self._told(surged):
                if self._context.paused():
                    surged.since = clock.now()
                else:
                    held = await self._advance(surged, followed)
                    if held != surged.held:
                        surged.held = held
                        self.wake()
                if surged.needs_none:
                    await clock.wait(surged.doubted, None)
                    surged.needs_none = None
                else:
                    await clock.wait(surged.changed, clock.now() + _TICK)
            if surged.release and not surged.replaced:
                await self._look_last(surged, surged.release, followed)

    async def _advance(self, surged: _SurgedPod, followed: Followed) -> bool:
        """Whether the pod is still to be held."""
        owned = await followed.read()
        pod, now, named = surged.entry.pod, self._context.clock.now(), self._context.nodes.named
        if surged.release is None and is_released(pod):
            # The answer to our patch was lost, or another leader sent it.
            replica = await self._deployments.read_replica(pod)
            surged.release = replica.release if replica else None
            if surged.release is None:
                return False
        if surged.release:
            surged.replaced = is_replaced(pod.uid, surged.release, owned, named)
            return (
                pod.ready
                and self._waits(min(surged.release.at, now))
                and not (
                    surged.replaced and is_replaced(pod.uid, surged.release, owned, named, now)
                )
                and not _stops_waiting(owned)
            )
        if not self._context.budgets.listed and now < surged.since + _LAST_LOOK:
            return True
        if surged.refusal or not self.state.node.ready:
            return False
        ruling = rule_on_surge(surged.entry, owned, named)
        if ruling.surges and owned.deployment:
            surged.held = True
            blockers = await followed.blockers(pod, owned.deployment, surged.entry.budgets)
            ruling = rule_on_surge(surged.entry, owned, named, blockers)
        if ruling.surges and owned.deployment:
            return await self._release(
                surged, followed, owned, owned.deployment.name, ruling.reason
            )
        if ruling.wanted:
            # Where nobody asked for a surge, a workload that may not run twice is no fault.
            quiet = not (self._context.policy.surge or asks_for_surge(pod))
            self._refuse(surged, ruling.reason, quiet=quiet)
        if ruling.safe_replica and (state := self.state.pods.get(pod.uid)):
            state.serves_elsewhere = True
            surged.needs_none = self._relies_on(state, ruling.safe_replica, followed)
        return False

    def _relies_on(self, state: PodState, other: Pod, followed: Followed) -> Callable[[], bool]:
        context, asked = self._context, _asked_of(state.entry)
        until = context.clock.now() + _RULING_HOLDS
        return lambda: (
            followed.is_current(other)
            and is_safe(context.nodes.named(other.node))
            and _asked_of(state.entry) == asked
            and (context.clock.now() < until or (state.request is not None and not state.failure))
        )

    async def _release(
        self,
        surged: _SurgedPod,
        followed: Followed,
        owned: DeploymentPods,
        deployment: str,
        reason: str,
    ) -> bool:
        pod, now = surged.entry.pod, self._context.clock.now()
        if self._told(surged) or self._context.paused():
            return True
        if not self.state.has_time_to_surge(surged.entry, now):
            self._refuse(surged, "no time is left for a replacement pod")
            return False
        patch = release_patch(pod, owned, deployment, now)
        try:
            surged.release = await self._deployments.patch(
                pod, patch, argo_cd_annotations(pod, owned)
            )
        finally:
            followed.changed()
        log.info("starting a successor", node=self.state.node.name, pod=pod.path, reason=reason)
        return True

    async def _look_last(self, surged: _SurgedPod, release: Release, followed: Followed) -> None:
        # A budget lets the eviction through as soon as it sees the successor, which may be first.
        followed.changed()
        try:
            async with asyncio.timeout(_LAST_LOOK):
                owned = await followed.read()
        except TimeoutError:
            return
        surged.replaced = is_replaced(
            surged.entry.pod.uid, release, owned, self._context.nodes.named
        )
        if is_unwanted(owned):
            surged.release = None

    def _refuse(self, surged: _SurgedPod, reason: str, *, quiet: bool = False) -> None:
        surged.refusal = reason
        (log.info if quiet else log.warning)(
            "no successor", node=self.state.node.name, pod=surged.entry.pod.path, why=reason
        )

    def _close(self, surged: _SurgedPod) -> None:
        if not surged.closed and (surged.release or surged.refusal):
            result = "replaced" if surged.replaced else "late" if surged.release else "refused"
            metrics.SURGES.labels(result).inc()
            finding = Finding.SURGED if surged.replaced else Finding.NOT_SURGED
            self.state.note(finding, [surged.entry.pod.path])
        surged.closed = True

    def close(self) -> None:
        for surged in self._pods.values():
            self._close(surged)


def _asked_of(entry: Entry) -> object:
    """What, of the pod and its budgets, can call for a successor."""
    return asks_for_surge(entry.pod), [(b.desired, bool(b.current)) for b in entry.budgets]


def _stops_waiting(owned: DeploymentPods) -> bool:
    return owned.deployment is None or is_unwanted(owned) or bool(owned.deployment.one_copy)


class SurgeIsOff(Step):
    """Says so when a pod asks for a successor, since the right to start one is not granted."""

    def close(self) -> None:
        drain = self.state
        told = (e.pod for e in drain.plan.entries if e.ours and drain.told(e.pod.uid))
        if asking := [pod.path for pod in told if asks_for_surge(pod)]:
            log.warning("pods ask for a successor, but SPOT_HANDLER_SURGE is off", pods=asking)
            metrics.SURGES.labels("refused").inc(len(asking))
            drain.note(Finding.NOT_SURGED, asking)
