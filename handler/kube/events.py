"""Kubernetes Events. They queue here and go out when they would hold nothing else up."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import structlog

from handler.core.node import Node
from handler.core.pod import Pod
from handler.core.times import write_time
from handler.kube.client import Json, KubeClient, KubeError, Pool
from handler.runtime.clock import Clock, monotonic
from handler.runtime.retry import Retry

log = structlog.get_logger()

_MOST_WAITING = 20_000
_COMPLAIN_EVERY = 60.0
_LONGEST_MESSAGE = 1000
_SENDERS = 2
_ATTEMPTS = 4


@dataclass(frozen=True, slots=True)
class Reference:
    api_version: str
    kind: str
    namespace: str
    name: str
    uid: str


@dataclass(frozen=True, slots=True)
class _Event:
    about: Reference
    reason: str
    message: str
    warning: bool
    at: float
    component: str
    annotations: Mapping[str, str] | None


class Events:
    def __init__(self, kube: KubeClient, clock: Clock, deferral: Callable[[], float]) -> None:
        """`deferral` gives the age up to which an Event is to wait for more urgent requests."""
        self._kube = kube
        self._clock = clock
        self._deferral = deferral
        # Those of nodes go first. When either is full, its oldest is dropped.
        self._of_nodes: deque[_Event] = deque(maxlen=_MOST_WAITING)
        self._of_pods: deque[_Event] = deque(maxlen=_MOST_WAITING)
        self._more = asyncio.Event()
        self._complained = -_COMPLAIN_EVERY

    def emit(
        self,
        about: Node | Pod | Reference,
        reason: str,
        message: str,
        *,
        warning: bool = False,
        component: str = "spot-handler",
        annotations: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(about, Pod):
            about = Reference("v1", "Pod", about.namespace, about.name, about.uid)
        elif isinstance(about, Node):
            about = Reference("v1", "Node", "", about.name, about.uid)
        event = _Event(about, reason, message, warning, self._clock.now(), component, annotations)
        (self._of_pods if about.namespace else self._of_nodes).append(event)
        self._more.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(_SENDERS):
                    tasks.create_task(self._send_for_ever(), name="events")
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    while waiting := self._of_nodes or self._of_pods:
                        await self._send(waiting.popleft())

    async def _send_for_ever(self) -> None:
        while await self._more.wait():
            waiting = self._of_nodes or self._of_pods
            if not waiting:
                self._more.clear()
            elif (longest := self._deferral()) and self._clock.now() - waiting[0].at < longest:
                await asyncio.sleep(0.1)
            else:
                await self._send(waiting.popleft())

    async def _send(self, event: _Event) -> None:
        path = f"/api/v1/namespaces/{event.about.namespace or 'default'}/events"
        body, retry = _body(event), Retry("cannot write an Event", 0.5, 4)
        for _ in range(_ATTEMPTS):
            try:
                await self._kube.request("POST", path, body=body, pool=Pool.EVENT, timeout=5)
            except KubeError as error:
                notable = error.kind or error.denied_by_admission
                if notable and monotonic() - self._complained > _COMPLAIN_EVERY:
                    self._complained = monotonic()
                    log.warning("cannot write an Event", error=str(error))
                if error.kind in {None, "denied"}:
                    return
                await retry.pause(error, quiet=True)
            else:
                return


def _body(event: _Event) -> Json:
    at = write_time(int(event.at))
    return {
        "metadata": {
            "name": f"{event.about.name[:200].rstrip('.-')}.{secrets.token_hex(8)}",
            "annotations": event.annotations,
        },
        "involvedObject": {
            "apiVersion": event.about.api_version,
            "kind": event.about.kind,
            "namespace": event.about.namespace,
            "name": event.about.name,
            "uid": event.about.uid,
        },
        "reason": event.reason,
        "message": event.message[:_LONGEST_MESSAGE],
        "type": "Warning" if event.warning else "Normal",
        "source": {"component": event.component},
        "reportingComponent": event.component,
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    }
