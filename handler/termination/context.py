"""What all drains share."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from handler.aws.ec2 import Ec2
from handler.aws.service import Aws
from handler.core.policy import Policy
from handler.kube.budgets import Budgets
from handler.kube.client import KubeClient
from handler.kube.events import Events
from handler.kube.nodes import Nodes
from handler.kube.pods import PodFeed
from handler.runtime.clock import Clock, monotonic
from handler.runtime.semaphore import PrioritySemaphore
from handler.settings import Settings
from handler.termination.evictor import Evictor

# How long no node must have been marked: once a storm is seen, and after a mark that stands alone.
_QUIET, _QUIET_ALONE = 0.2, 0.03
_ALONE_AFTER = 1.0
_LONGEST_SETTLE = 5.0
# In pods that are yet to be told.
_SMALLEST_STORM = 150
_PACE_PER_DRAIN, _SLOWEST_PACE = 0.005, 0.5
_PLANS_AT_ONCE = 32


@dataclass
class Storm:
    """Keeps evictions from pushing pods onto nodes that are about to be marked."""

    # Whether intake has notices in hand that are not on their Nodes yet.
    marking: Callable[[], bool] = lambda: False
    # The pods of all drains that have not been told to stop yet.
    backlog: int = 0
    # The same, by namespace.
    waiting: Counter[str] = field(default_factory=Counter)
    drains: int = 0
    _last_mark: float = -math.inf
    _alone: bool = True
    _planning: PrioritySemaphore = field(
        default_factory=lambda: PrioritySemaphore(lambda: _PLANS_AT_ONCE)
    )

    def recount(self, before: list[str], after: list[str]) -> None:
        """Takes the namespaces of one drain's waiting pods."""
        self.backlog += len(after) - len(before)
        self.waiting.update(after)
        self.waiting.subtract(before)
        for namespace in set(before):
            if not self.waiting[namespace]:
                del self.waiting[namespace]

    async def turn_to_plan(self, deadline: float) -> None:
        """Few plans are made between two looks at the sockets, where the Lease's answer may be."""
        if self.drains > _PLANS_AT_ONCE:
            async with self._planning.turn(deadline):
                await asyncio.sleep(0)

    @property
    def pace(self) -> float:
        """How long a drain lets changes gather. A plan for each would cost half of our CPU."""
        return min((self.drains - 1) * _PACE_PER_DRAIN, _SLOWEST_PACE)

    def marked(self) -> None:
        self._alone = monotonic() > self._last_mark + _ALONE_AFTER
        self._last_mark = monotonic()

    @property
    def has_begun(self) -> bool:
        return self.marking() or not self._alone

    async def passed(self, evictor: Evictor, every: float = 0.05, most: float = math.inf) -> None:
        """Holds work that can wait back from a storm's evictions, but not for ever."""
        began = monotonic()
        while monotonic() - began < min(evictor.deferral, most):
            if self.backlog < _SMALLEST_STORM:
                return
            await asyncio.sleep(every)

    def settled_by(self, time_left: float) -> float:
        return monotonic() + min(_LONGEST_SETTLE, time_left / 20)

    async def settle(self, until: float) -> None:
        """Waits until no node has been marked for a moment, but no longer than `until`."""
        while (now := monotonic()) < until:
            quiet = _QUIET_ALONE if self._alone else _QUIET
            quiet_at = now + quiet / 2 if self.marking() else self._last_mark + quiet
            if quiet_at <= now:
                return
            await asyncio.sleep(min(quiet_at, until) - now)


@dataclass(frozen=True, kw_only=True)
class DrainContext:
    settings: Settings
    policy: Policy
    clock: Clock
    kube: KubeClient
    aws: Aws
    ec2: Ec2
    nodes: Nodes
    pods: PodFeed
    budgets: Budgets
    evictor: Evictor
    events: Events
    storm: Storm
    leading: Callable[[], bool]
    paused: Callable[[], bool]

    @property
    def own_pod(self) -> str:
        """The replica's own pod, as namespace/name. It evicts itself when all else is done."""
        return self.settings.pod_name and f"{self.settings.namespace}/{self.settings.pod_name}"
