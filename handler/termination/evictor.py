"""Sends all nodes' evictions: the earliest deadline first, as fast as the API server takes them."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial

from handler.core.eviction import Answer, Request, Status, Verb
from handler.core.notice import SPOT_LEAD
from handler.core.plan import Entry
from handler.core.pod import Budget, Pod, refusing
from handler.core.verdict import Reason
from handler.kube import removal
from handler.kube.budgets import Budgets
from handler.kube.client import KubeClient, KubeError
from handler.kube.disruption import DisruptionTargets
from handler.kube.throttle import PROMPT
from handler.runtime.clock import Clock, monotonic
from handler.runtime.semaphore import PrioritySemaphore, Turn
from handler.termination.slow_namespaces import SlowNamespaces

# Evictions under one budget conflict inside the API server: more at once are no faster.
_PER_BUDGET = 8
# For this long, one refusal by an unchanged budget answers for the pods that it has refused before.
_REFUSAL_HOLDS = 10.0
# For each eviction, the API server reads all the budgets of the namespace. So those that our watch
# shows to have no room are asked again no more often than this, all together.
_BETWEEN_REPEATS = 0.5
# The longest must leave the delete that follows most of the last effort.
_LAST_TRY, _LONGEST_LAST_TRY = 3.0, 5.0
_LONGEST_REST = 5.0
_DEFERRAL = 30.0
_MOST_IN_DOUBT = _MOST_REFUSALS = 20_000
_REACHED = frozenset({Status.ACCEPTED, Status.GONE})
_URGENCY = {Verb.DELETE: -math.inf, Verb.LAST_TRY: 0.0}


class Evictor:
    def __init__(
        self,
        kube: KubeClient,
        budgets: Budgets,
        clock: Clock,
        concurrency: int,
        allowed: Callable[[], bool],
    ) -> None:
        """`allowed` is asked just before each request: a frozen leader may have been replaced."""
        self._kube = kube
        self._budgets = budgets
        self._clock = clock
        self._allowed = allowed
        self._concurrency = concurrency
        self._latency = self._repeat_at = 0.0
        self._semaphore = PrioritySemaphore(lambda: concurrency)
        self.slow = SlowNamespaces(kube, concurrency)
        self._of_budgets: dict[str, PrioritySemaphore] = {}
        # By budget: its version at its last refusal, until when that holds, and its words.
        self._refusals: dict[str, tuple[int, float, str]] = {}
        self.disruption_targets = DisruptionTargets(kube, clock, lambda: concurrency)
        # By uid, the last version known from before a delete that has had no answer.
        self._in_doubt: dict[str, int] = {}

    @property
    def busy(self) -> bool:
        return not (self._semaphore.idle and self.slow.idle)

    @property
    def deferral(self) -> float:
        """For how many seconds work that can wait is to leave the API server to evictions."""
        if not self.busy:
            return 0
        # Evictions that hang can go on for hours, and cost the server little.
        return SPOT_LEAD if self.slow.any_flows else _DEFERRAL

    @property
    def seconds_per_eviction(self) -> float:
        """At the rate that is being reached, or would be with every slot in use."""
        return self._latency / self._concurrency

    async def send(self, request: Request, deadline: float, latest: Callable[[], Entry]) -> Answer:
        """`latest` is read at the pod's turn, since the first delete fixes its grace period."""
        pod, asked = request.entry.pod, monotonic()
        urgency, budgets = _URGENCY.get(request.verb, deadline), self._budgets.of(pod)
        if request.verb is Verb.DELETE:
            since = self.disruption_targets.delay
            delete = partial(self._delete, request, deadline, latest, since)
            return await self._in_turn(request, urgency, delete)
        if request.verb is Verb.LAST_TRY:
            last_try = partial(self._last_try, request, latest, asked)
            return await self._in_turn(request, urgency, last_try)
        if refusal := self._known_refusal(request, budgets):
            return Answer(Status.REFUSED, budgets, refusal)
        send = partial(self._send, request, latest)
        if not budgets:
            return await self._in_turn(request, urgency, send)

        def room() -> int:
            return min([_PER_BUDGET, *(budget.room for budget in self._budgets.of(pod))])

        path = budgets[0].path
        of_budget = self._of_budgets.setdefault(path, PrioritySemaphore(room))
        try:
            async with of_budget.turn(urgency):
                return await self._in_turn(request, urgency, send)
        finally:
            if of_budget.idle and self._of_budgets.get(path) is of_budget:
                del self._of_budgets[path]

    async def _in_turn(
        self, request: Request, urgency: float, send: Callable[[], Awaitable[Answer]]
    ) -> Answer:
        """A request that is overdue gives its slot back, and sends its namespace's others aside."""
        namespace, verb, slow = request.entry.pod.namespace, request.verb, self.slow
        if not slow.holds(namespace, verb):
            mark = partial(slow.mark, namespace, verb)
            async with self._semaphore.turn(urgency, self._patience, mark) as turn:
                if not slow.holds(namespace, verb):
                    return await self._timed(request, send, turn)
        async with slow.turn(namespace, verb, urgency):
            return await self._timed(request, send, None)

    def _patience(self) -> float:
        return max(PROMPT, 4 * self._latency)

    async def _timed(
        self, request: Request, send: Callable[[], Awaitable[Answer]], turn: Turn | None
    ) -> Answer:
        began, namespace = monotonic(), request.entry.pod.namespace
        answer = await send()
        took = monotonic() - began
        if turn and not turn.overdue:
            self._latency += (took - self._latency) / 8 if answer.status in _REACHED else 0
        elif took > self._patience():
            self.slow.mark(namespace, request.verb)
        if request.verb is not Verb.DELETE and answer.status is Status.ACCEPTED:
            self.slow.evicted_in(namespace, took if took > self._patience() else 0)
        return answer

    async def _last_try(
        self, request: Request, latest: Callable[[], Entry], asked: float
    ) -> Answer:
        pod = request.entry.pod
        # While evictions get through, giving up only costs a busy server a delete's two writes.
        budgets, stalls = self._budgets.of(pod), not self.slow.flows(pod.namespace)
        slow = stalls and self.slow.holds(pod.namespace, request.verb)
        # Tries under one budget sleep in the API server, and would hold up a long queue.
        late = (budgets or slow) and monotonic() - asked > _LAST_TRY
        if late or (stalls and self.slow.eviction_takes(pod.namespace) > _LAST_TRY):
            status = Status.REFUSED if refusing(pod, budgets) else Status.FAILED
            return Answer(status, budgets, "no time was left to ask for an eviction again")
        return await self._send(request, latest)

    async def _delete(
        self, request: Request, deadline: float, latest: Callable[[], Entry], since: float
    ) -> Answer:
        uid, version = request.entry.pod.uid, 0
        if self._allowed():
            version = await self.disruption_targets.set(latest().pod, deadline, since)
        answer = await self._send(request, latest)
        if answer.status is Status.UNANSWERED:
            self._in_doubt[uid] = max(
                version, request.entry.pod.version, self._in_doubt.get(uid, 0)
            )
            if len(self._in_doubt) > _MOST_IN_DOUBT:
                del self._in_doubt[next(iter(self._in_doubt))]
        return answer

    def _precondition(self, asked: Pod, pod: Pod) -> int:
        """Keeps an eviction off a pod that our delete, or an earlier leader's, has reached.

        It would put its reason in our condition, keep the time, and so pass for having come first.
        """
        version = self._in_doubt.get(pod.uid, asked.version if pod.marked_by_us else 0)
        return max(version, pod.version) if version and pod.killed_at is None else version

    async def _send(self, request: Request, latest: Callable[[], Entry]) -> Answer:
        pod = request.entry.pod
        budgets, grace = self._budgets.of(pod), latest().grace(self._clock.now())
        if not self._allowed():
            return Answer(Status.FAILED, budgets, "this replica may not evict now")
        if refusal := self._known_refusal(request, budgets):
            return Answer(Status.REFUSED, budgets, refusal)
        try:
            if request.verb is Verb.DELETE:
                await removal.delete(self._kube, pod, grace, self.slow.delete_takes(pod.namespace))
            else:
                # On a busy server, a try that is given up costs a delete's two writes as well.
                brief = min(max(_LAST_TRY, self._patience()), _LONGEST_LAST_TRY)
                within = brief if request.verb is Verb.LAST_TRY else None
                version = self._precondition(pod, latest().pod)
                self._repeat_at = max(self._repeat_at, monotonic() + _BETWEEN_REPEATS)
                await removal.evict(self._kube, pod, grace, within, version)
        except KubeError as error:
            if pod.ready and len(budgets) == 1 and error.by_budget and error.status == 429:
                self._remember(budgets[0], str(error))
            elif error.kind == "throttled" and request.verb is Verb.EVICT:
                # In its slot, so that no other eviction takes its place before then.
                await asyncio.sleep(min(error.retry_after or 0.2, _LONGEST_REST))
            return Answer(_status(error), budgets, str(error))
        return Answer(Status.ACCEPTED, budgets, grace=grace)

    def _remember(self, budget: Budget, words: str) -> None:
        self._refusals.pop(budget.path, None)
        self._refusals[budget.path] = budget.version, monotonic() + _REFUSAL_HOLDS, words
        if len(self._refusals) > _MOST_REFUSALS:
            del self._refusals[next(iter(self._refusals))]

    def _known_refusal(self, request: Request, budgets: tuple[Budget, ...]) -> str:
        # Each pod is really asked once: for some operators, the request itself starts a move.
        pod, before = request.entry.pod, request.instead_of
        asked = before and before.reason == Reason.BUDGET and request.verb is Verb.EVICT
        if not (asked and pod.ready and len(budgets) == 1 and budgets[0].path in self._refusals):
            return ""
        version, until, words = self._refusals[budgets[0].path]
        if refusing(pod, budgets):
            return words if monotonic() < max(until, self._repeat_at) else ""
        return words if version == budgets[0].version and monotonic() < until else ""


def _status(error: KubeError) -> Status:
    if error.denied_by_admission:
        return Status.DENIED
    if error.status == 404 or (error.status == 409 and "UID in" in str(error)):
        return Status.GONE
    if error.by_budget:
        return Status.REFUSED
    return Status.FAILED if 400 <= error.status < 500 else Status.UNANSWERED
