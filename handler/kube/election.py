"""Chooses the replica that leads terminations, through a Lease.

Only monotonic time is compared: the Lease has run out when we have seen it unchanged for its
duration. A leader gives up earlier than that, counted from when it sent its last good renewal.

While writes are slow, the duration is long enough for two of them. No renewal ends the Lease sooner
than the one before it, since it may land without our hearing of it.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

import structlog

from handler.kube.client import Json, KubeClient, KubeError, Pool
from handler.kube.resend import LONGEST_WRITE
from handler.runtime.clock import monotonic
from handler.telemetry import metrics

log = structlog.get_logger()

LEASE = "spot-handler"
PAUSED = "spot-handler/paused"
# Set by a leader whose node is going, or that cannot reach AWS. A fit replica then takes over.
LEAVING = "spot-handler/leader-leaving"
DURATION = 7
_TRUSTED_FOR = 6.0
_PERIOD = 1.0
_LOOK_EVERY = 0.75
_CUT_OFF_AFTER = 15.0
# A prompt write after a slow one proves little: only some of a webhook's replicas may hang.
_SLOW_WRITE, _STAYS_SLOW = 2.0, 30.0


def duration_of(lease: Json | None) -> int:
    """Its holder's, which another release may set otherwise."""
    return int((lease or {}).get("spec", {}).get("leaseDurationSeconds") or DURATION)


def is_flagged(lease: Json | None, annotation: str) -> bool:
    annotations = (lease or {}).get("metadata", {}).get("annotations") or {}
    return annotations.get(annotation, "").strip().lower() in {"true", "yes", "on", "1"}


class Election:
    def __init__(
        self, kube: KubeClient, namespace: str, identity: str, doomed: Callable[[], bool]
    ) -> None:
        self._kube = kube
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._identity = identity
        self._doomed = doomed
        # For how many seconds this replica has been unable to reach AWS.
        self.cut_off_for: Callable[[], float] = lambda: 0
        self._lease: Json | None = None
        self._changed_at = self._renewed_at = self._leads_until = -math.inf
        self._slowest_write, self._slow_until = 0.0, -math.inf
        self._renewal: object = None
        self.problem: KubeError | None = KubeError("not read yet")

    @property
    def leading(self) -> bool:
        return monotonic() < self._leads_until

    @property
    def responsible(self) -> bool:
        """Whether we lead or, as far as we can see, no one does."""
        return self._holder() in {"", self._identity} or self._time_left() <= 0

    @property
    def paused(self) -> bool:
        return is_flagged(self._lease, PAUSED)

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `lead` for as long as we lead, each time that we do."""
        metrics.LEADER.set_function(lambda: self.leading)
        try:
            while True:
                await self._attempt()
                if self.leading:
                    await self._term(lead)
                else:
                    left = self._time_left()
                    await asyncio.sleep(left if 0 < left < _LOOK_EVERY else _LOOK_EVERY)
        finally:
            await self._resign()

    async def _term(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        log.info("leading", identity=self._identity)
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(lead(), name="leader")
            while self.leading:
                left = self._leads_until - monotonic()
                # Counted from the last renewal's sending, so that a slow answer costs no more.
                due_in = self._renewed_at + _PERIOD - monotonic()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await asyncio.sleep(_PERIOD / 4 if self.problem else due_in)
                        await self._attempt()
            work.cancel()
        log.warning("no longer leading", identity=self._identity)

    async def _attempt(self) -> None:
        try:
            if not self.leading:
                await self._read()
            try:
                await self._claim()
            except KubeError as error:
                if error.status not in {404, 409}:
                    raise
                # Another replica, or a person's annotation, came first.
                await self._read()
                await self._claim()
        except KubeError as error:
            if (error.kind or error.denied_by_admission) and str(error) != str(self.problem):
                log.warning("cannot reach the Lease", error=str(error))
            self.problem = error
        else:
            self.problem = None

    async def _read(self) -> None:
        try:
            self._observe(await self._call("GET", f"{self._leases}/{LEASE}"))
        except KubeError as error:
            if error.status != 404:
                raise
            self._lease = None

    async def _claim(self) -> None:
        relieves = is_flagged(self._lease, LEAVING) and not (self._doomed() or self.cut_off_for())
        # A leader whose writes are slow would be slow to hear that it has been relieved.
        if not (self.responsible or (relieves and duration_of(self._lease) <= DURATION)):
            self._leads_until = 0
            return
        sent = monotonic()
        if sent > self._slow_until:
            self._slowest_write = 0
        slack = max(2 * self._slowest_write, self._leads_until - (sent + _TRUSTED_FOR))
        try:
            await self._write(self._identity, DURATION + math.ceil(slack))
        except KubeError as error:
            # The conflict may be that of a copy with the write itself.
            if error.status == 409:
                self._note_write(sent)
            raise
        self._note_write(sent)
        self._renewed_at, self._leads_until = sent, sent + _TRUSTED_FOR + slack

    def _note_write(self, sent: float) -> None:
        if (took := monotonic() - sent) > _SLOW_WRITE:
            self._slowest_write = max(self._slowest_write, min(took, LONGEST_WRITE))
            self._slow_until = monotonic() + _STAYS_SLOW

    async def _resign(self) -> None:
        self._leads_until = 0
        with contextlib.suppress(KubeError, TimeoutError):
            async with asyncio.timeout(1.5):
                # Read again: a renewal that was cancelled in flight may have landed.
                await self._read()
                if self._holder() == self._identity:
                    await self._write("")

    async def _write(self, holder: str, duration: int = DURATION) -> None:
        old = self._lease or {"metadata": {"name": LEASE}, "spec": {}}
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = old["spec"] | {
            "holderIdentity": holder,
            "leaseDurationSeconds": duration,
            "renewTime": now,
        }
        if holder and holder != self._holder():
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        annotations = dict(old["metadata"].get("annotations") or {})
        annotations.pop(LEAVING, None)
        if holder and (self._doomed() or self.cut_off_for() > _CUT_OFF_AFTER):
            annotations[LEAVING] = "true"
        body = {"metadata": old["metadata"] | {"annotations": annotations}, "spec": spec}
        if self._lease:
            self._observe(await self._call("PUT", f"{self._leases}/{LEASE}", body))
        else:
            self._observe(await self._call("POST", self._leases, body))

    async def _call(self, method: str, path: str, body: Json | None = None) -> Json:
        # A write is only sent again at its timeout; a read would be given up.
        timeout = 2 if body else _TRUSTED_FOR / 2
        return await self._kube.request(method, path, body=body, pool=Pool.LEASE, timeout=timeout)

    def _observe(self, lease: Json) -> None:
        self._lease = lease
        renewal = self._holder(), lease["spec"].get("renewTime")
        if renewal != self._renewal:
            self._renewal, self._changed_at = renewal, monotonic()

    def _holder(self) -> str:
        return str(self._lease["spec"].get("holderIdentity") or "") if self._lease else ""

    def _time_left(self) -> float:
        return self._changed_at + duration_of(self._lease) - monotonic()
