"""Keeps lifecycle actions alive, and completes them."""

import asyncio
import math
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import structlog

from handler.aws.autoscaling import Action, AutoScaling, Timeouts
from handler.aws.errors import AwsError
from handler.core.backoff import Backoff
from handler.telemetry import metrics
from handler.telemetry.clock import Clock

log = structlog.get_logger()

# For a hook that we may not describe: the shortest that Auto Scaling allows.
_SHORTEST = Timeouts(heartbeat=30, overall=3000)
_LONGEST_INTERVAL = 60.0
_IDLE = 0.5


@dataclass(eq=False)
class Pulse:
    action: Action
    issued: float
    # When we mean to let go at the latest.
    limit: float
    # Called when `gone` or `timeouts` is set.
    changed: Callable[[], None]
    beating: Callable[[], bool]
    timeouts: Timeouts | None = None
    # Auto Scaling no longer knows the action.
    gone: bool = False
    last_beat: float | None = None
    backoff: Backoff = field(default_factory=lambda: Backoff(0.5, 5))


class Heartbeats:
    def __init__(self, autoscaling: AutoScaling, clock: Clock) -> None:
        self._autoscaling = autoscaling
        self._clock = clock
        self._pulses: set[Pulse] = set()
        metrics.HOOKS_HELD.set_function(lambda: len({pulse.action for pulse in self._beating()}))
        metrics.HOOK_TIME_LEFT.set_function(
            lambda: min((left for left, _ in self._times()), default=math.inf)
        )
        metrics.HOOK_TIME_USED.set_function(
            lambda: max((1 - left / whole for left, whole in self._times()), default=0)
        )

    @asynccontextmanager
    async def keeping(self, pulse: Pulse) -> AsyncIterator[Pulse]:
        self._pulses.add(pulse)
        beats = asyncio.create_task(self._beat(pulse), name=f"heartbeats {pulse.action.instance}")
        try:
            yield pulse
        finally:
            self._pulses.discard(pulse)
            beats.cancel()
            await asyncio.wait([beats])

    async def complete(self, action: Action, transition: str, result: str, until: float) -> bool:
        """Tries until it is done or `until` has passed, when the action is over in any case."""
        backoff = Backoff(0.25, 5)
        while True:
            try:
                result = result if await self._autoscaling.complete(action) else "gone"
            except AwsError as error:
                wait = backoff.failed()
                if backoff.worth_logging:
                    log.warning("cannot complete the hook", **_naming(action), error=str(error))
                if self._clock.now() > until:
                    return False
                await asyncio.sleep(wait)
            else:
                settled(action, transition, result)
                return True

    async def _beat(self, pulse: Pulse) -> None:
        while not pulse.gone:
            if not pulse.beating():
                pulse.last_beat = None
                await asyncio.sleep(_IDLE)
                continue
            pulse.last_beat = pulse.last_beat or self._clock.now()
            try:
                sent = self._clock.now()
                pulse.gone = not await self._autoscaling.heartbeat(pulse.action)
            except AwsError as error:
                wait = pulse.backoff.failed()
                if pulse.backoff.worth_logging:
                    log.warning("heartbeat failed", **_naming(pulse.action), error=str(error))
            else:
                pulse.backoff.succeeded()
                pulse.last_beat, wait = sent, math.inf
            if pulse.timeouts is None and not pulse.gone:
                pulse.timeouts = await self._timeouts(pulse.action)
            pulse.changed()
            # A quarter of the timeout leaves room for retries; jitter keeps a storm's apart.
            interval = pulse.timeouts.heartbeat / 4 if pulse.timeouts else 2
            await asyncio.sleep(min(wait, interval, _LONGEST_INTERVAL) * random.uniform(0.7, 1))

    async def _timeouts(self, action: Action) -> Timeouts | None:
        try:
            return await self._autoscaling.timeouts(action)
        except AwsError as error:
            if error.kind != "denied":
                return None
            log.warning("assuming the shortest hook", **_naming(action), error=str(error))
            return _SHORTEST

    def _beating(self) -> list[Pulse]:
        return [pulse for pulse in self._pulses if pulse.beating() and not pulse.gone]

    def _times(self) -> list[tuple[float, float]]:
        """For each way in which a held action can run out: the time left, and the time allowed."""
        now, times = self._clock.now(), []
        for pulse in self._beating():
            times.append((max(0, pulse.limit - now), max(1, pulse.limit - pulse.issued)))
            allowed = (pulse.timeouts or _SHORTEST).heartbeat
            times.append((max(0, (pulse.last_beat or now) + allowed - now), allowed))
        return times


def settled(action: Action, transition: str, result: str) -> None:
    metrics.HOOKS.labels(transition, result).inc()
    words = {
        "completed": "hook completed",
        "out_of_time": "hook out of time",
        "gone": "hook already over",
        "foreign": "hook left to its owner",
    }
    (log.warning if result == "out_of_time" else log.info)(
        words[result], **_naming(action), transition=transition
    )


def _naming(action: Action) -> dict[str, str]:
    return {"instance": action.instance, "group": action.group, "hook": action.hook}
