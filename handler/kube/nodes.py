"""The watched index of Nodes, and the one writer of them.

A deadline outranks the record. When writes to a Node that is forced to go keep failing, the leader
keeps its record in memory, shows it to every reader in place of the Node's own, and writes it as
soon as it can. Until then the Node has none of the marks that the record calls for.
"""

import asyncio
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce

import structlog

from handler.core.demand import demand_of, updated
from handler.core.marks import node_patch
from handler.core.node import Node
from handler.core.policy import Policy
from handler.core.record import Record
from handler.core.record_format import NewerRecordError
from handler.kube.client import Json, KubeClient, KubeError
from handler.kube.informer import Informer, Listeners
from handler.runtime.clock import Clock, monotonic
from handler.runtime.retry import Retry
from handler.telemetry import metrics

log = structlog.get_logger()

NODES = "/api/v1/nodes"
_ATTEMPTS = 12
# How long writes may fail, as a share of the time to the deadline and in seconds. Until a node is
# cordoned, what is evicted from it can come back, so a passing fault is worth waiting out.
_PATIENCE, _LONGEST_PATIENCE = 0.05, 30.0
# For one write that is still out. Of a spot warning, it is more than a webhook's default 10 s.
_PATIENCE_FOR_AN_ANSWER = 0.125
_HAND_OVER = 0.5

# Gets the Node before and after a change; None where it did not or does not exist.
Listener = Callable[[Node | None, Node | None], None]


class NodeGoneError(Exception):
    """The Node has been deleted, or another has taken its name."""


class Nodes:
    def __init__(
        self,
        kube: KubeClient,
        policy: Policy,
        clock: Clock,
        only: str = "",
        leading: Callable[[], bool] = lambda: False,
    ) -> None:
        """With `only`, it watches just the Node of that name."""
        self._kube = kube
        self._policy = policy
        self._clock = clock
        self._leading = leading
        self._writing: weakref.WeakValueDictionary[str, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )
        # By uid, the records that are kept in memory; and those changed since they were last sent.
        self.records: dict[str, Record] = {}
        self._unsent: set[str] = set()
        self._kept = asyncio.Event()
        # By uid, when the writes that are failing began, and when the last of them ended.
        self._failing: dict[str, tuple[float, float]] = {}
        self._listeners: Listeners[[Node | None, Node | None]] = Listeners(
            "nodes", _warn, self._tell_followers
        )
        # By instance.
        self._followers: dict[str, list[Callable[[Node], None]]] = {}
        params = {"fieldSelector": f"metadata.name={only}"} if only else None
        self.watch = Informer(
            kube, NODES, Node.from_object, self._changed, index=lambda n: n.instance, params=params
        )
        if only:
            # There is one such watch for each node of the cluster.
            self.watch.at_rest = lambda: (
                not any(node.record.started and not node.record.verdict for node in self)
            )
        # The names of the Nodes whose own record has a notice.
        self._noticed: set[str] = set()

    def __iter__(self) -> Iterator[Node]:
        return iter([self._shown(node) for node in self.watch])

    def with_notices(self) -> list[Node]:
        """For what looks again and again: it costs nothing in a large cluster at rest."""
        if self.records:
            return [node for node in self if node.record.notices]
        return [node for name in sorted(self._noticed) if (node := self.named(name))]

    def named(self, name: str) -> Node | None:
        node = self.watch.get(name)
        return node and self._shown(node)

    def latest(self, node: Node) -> Node | None:
        """The same Node as it is now, or None if it is gone."""
        found = self.named(node.name)
        return found if found and found.uid == node.uid else None

    def of_instance(self, instance: str) -> list[Node]:
        """One, as a rule. A kubelet that registers under a new name leaves a second."""
        return [self._shown(node) for _, node in sorted(self.watch.indexed(instance).items())]

    def unwritten(self, node: Node) -> bool:
        """Whether its record is only in this replica's memory, and is yet to be written."""
        return node.uid in self.records

    def is_ours(self, node: Node) -> bool:
        return bool(node.instance) and self._policy.node_selector.matches(node.labels)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Tells the listener of every Node that there is, then of every change."""
        with self._listeners.including(listener):
            alone = Listeners("nodes", listener)
            for node in self:
                alone.tell(None, node)
            yield

    @contextmanager
    def following(self, instance: str, follower: Callable[[Node], None]) -> Iterator[None]:
        """Tells the follower of this instance's Nodes, then of each that appears or changes."""
        self._followers.setdefault(instance, []).append(follower)
        try:
            for node in self.of_instance(instance):
                follower(node)
            yield
        finally:
            self._followers[instance].remove(follower)
            if not self._followers[instance]:
                del self._followers[instance]

    @property
    def followed(self) -> int:
        return len(self._followers)

    def _tell_followers(self, _: Node | None, new: Node | None) -> None:
        if new:
            for follower in self._followers.get(new.instance, ()):
                follower(new)

    async def read(self, name: str) -> Node | None:
        """The Node as the API server has it now."""
        try:
            return self._take(await self._kube.request("GET", f"{NODES}/{name}"))
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    async def update(
        self, node: Node, change: Callable[[Record], Record] = lambda record: record
    ) -> tuple[Node, Node]:
        """Changes the record and its marks in one patch, and returns the Node before and after.

        `change` is called again after each conflict.
        """
        if node.uid not in self.records:
            began = monotonic()
            try:
                if written := await self._patch_in_time(node, change):
                    return written
            except KubeError as error:
                if not self._cannot_wait(node, change, began):
                    raise
                log.warning("going on without writing the Node", node=node.name, error=str(error))
                self._count_refusal(error)
        if self.latest(node) is None:
            raise NodeGoneError(node.name)
        before, after = self._keep(node, change)
        if after.record != before.record:
            self._unsent.add(node.uid)
            self._listeners.tell(before, after)
        self._kept.set()
        return before, after

    async def _patch_in_time(
        self, node: Node, change: Callable[[Record], Record]
    ) -> tuple[Node, Node] | None:
        """None if the record has come to be kept in memory meanwhile."""
        loop, began = asyncio.get_running_loop(), monotonic()

        def bound() -> None:
            if (left := self._time_left(node, change)) < math.inf:
                limit.reschedule(began + _share(left, _PATIENCE_FOR_AN_ANSWER))

        # Few writes last a second, and only those are worth working out the deadline for.
        timer = loop.call_later(1, bound)
        try:
            async with (
                asyncio.timeout(None) as limit,
                self._writing.setdefault(node.name, asyncio.Lock()),
            ):
                return None if node.uid in self.records else await self._patch(node, change)
        except TimeoutError:
            raise KubeError(f"no answer in {monotonic() - began:.0f} s") from None
        finally:
            timer.cancel()

    async def write_kept(self) -> None:
        """Writes the records that are kept in memory, until each has gone in."""
        retry = Retry("cannot write a Node", 0.5, 4)
        while await self._kept.wait():
            await asyncio.sleep(0.25)
            self._kept.clear()
            async with asyncio.TaskGroup() as tasks:
                kept = filter(self.unwritten, self.watch)
                writes = [tasks.create_task(self._write_kept(node)) for node in kept]
            if problem := next(filter(None, (write.result() for write in writes)), None):
                self._kept.set()
                await retry.pause(problem)
            else:
                retry.succeeded()

    async def hand_over_kept(self) -> None:
        """Runs for a term, and at its end tries once more: the next leader has only the Nodes."""

        async def write(node: Node) -> None:
            with suppress(KubeError, NodeGoneError, NewerRecordError):
                await self._patch(node, lambda record: self.records.get(node.uid, record))

        try:
            await asyncio.Future()
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HAND_OVER), asyncio.TaskGroup() as tasks:
                    for node in filter(self.unwritten, self.watch) if self.records else ():
                        tasks.create_task(write(node))

    async def _write_kept(self, node: Node) -> KubeError | None:
        def kept(record: Record) -> Record:
            self._unsent.discard(node.uid)
            return self.records.get(node.uid, record)

        with suppress(NodeGoneError, NewerRecordError):
            try:
                await self._patch(node, kept)
            except KubeError as error:
                self._count_refusal(error)
                return error
            if node.uid in self._unsent:
                return None
            log.info("the Node is written after all", node=node.name)
        before = self.latest(node)
        self.records.pop(node.uid, None)
        if before:
            self._listeners.tell(before, self.latest(node))
        return None

    def _cannot_wait(self, node: Node, change: Callable[[Record], Record], began: float) -> bool:
        """Notes a failed write, and tells whether such writes have had their share of the time."""
        if self.latest(node) is None:
            return False
        since, last = self._failing.get(node.uid, (began, began))
        since = since if began - last < _LONGEST_PATIENCE else began
        self._failing[node.uid] = since, monotonic()
        left = self._time_left(node, change)
        return left < math.inf and monotonic() - since >= _share(left, _PATIENCE)

    def _time_left(self, node: Node, change: Callable[[Record], Record]) -> float:
        """Until the deadline that the changed record gives, if we are the one to keep it."""
        if (known := self.latest(node)) is None or not self._leading():
            return math.inf
        now = self._clock.now()
        demand = demand_of(known, updated(known, change, self._policy, now), self._policy, now)
        return math.inf if demand is None or demand.deadline is None else demand.deadline - now

    def _count_refusal(self, error: KubeError) -> None:
        metrics.LAST_UNWRITTEN.labels(_reason(error)).set(self._clock.now())

    def _keep(self, node: Node, change: Callable[[Record], Record]) -> tuple[Node, Node]:
        before = self.latest(node) or self._shown(node)
        self.records[node.uid] = updated(before, change, self._policy, self._clock.now())
        return before, self._shown(before)

    def _shown(self, node: Node) -> Node:
        record = self.records.get(node.uid)
        return node if record is None else replace(node, record=record, record_problem=None)

    def _changed(self, old: Node | None, new: Node | None) -> None:
        before = old and self._shown(old)
        if new and new.record.notices:
            self._noticed.add(new.name)
        elif old:
            self._noticed.discard(old.name)
        if old and new is None:
            self.records.pop(old.uid, None)
            self._failing.pop(old.uid, None)
            self._unsent.discard(old.uid)
        elif old and new and new.uid in self.records and new.record != old.record:
            ours, theirs = self.records[new.uid], new.record
            first = self._leading() or theirs.started is None
            self.records[new.uid] = _merged(ours, theirs) if first else _merged(theirs, ours)
        self._listeners.tell(before, new and self._shown(new))

    async def _patch(self, node: Node, change: Callable[[Record], Record]) -> tuple[Node, Node]:
        known = self.watch.get(node.name)
        newer = known and known.uid == node.uid and known.version >= node.version
        current = known if known and newer else node
        retry = Retry("cannot write a Node", 0.002, 0.1)
        for _ in range(_ATTEMPTS):
            try:
                return current, await self._write(current, change)
            except KubeError as error:
                if error.status not in {404, 409} or error.denied_by_admission:
                    raise
                await retry.pause(error, quiet=True)
            fresh = await self.read(node.name)
            if fresh is None or (fresh.uid, fresh.instance) != (node.uid, node.instance):
                raise NodeGoneError(node.name)
            current = fresh
        raise KubeError(f"the Node {node.name} changed under {_ATTEMPTS} writes in a row", 409)

    async def _write(self, node: Node, change: Callable[[Record], Record]) -> Node:
        if isinstance(node.record_problem, NewerRecordError):
            raise NewerRecordError(f"the record on {node.name}: {node.record_problem}")
        now, policy = self._clock.now(), self._policy
        patch = node_patch(node, updated(self._shown(node), change, policy, now), policy, now)
        if patch is None:
            return node
        item = await self._kube.request("PATCH", f"{NODES}/{node.name}", body=patch, timeout=5)
        self._failing.pop(node.uid, None)
        return self._take(item)

    def _take(self, item: Json) -> Node:
        self.watch.refresh(item, node := Node.from_object(item))
        return node


def _share(time_left: float, share: float) -> float:
    return min(max(time_left * share, 1), _LONGEST_PATIENCE)


def _merged(record: Record, other: Record) -> Record:
    """The first one's account of the drain, with the notices, tombstones and marks of both."""
    released = {**other.released, **record.released}
    record = replace(record, marks=record.marks | other.marks, released=released)
    for slot, at in other.ended.items():
        record = record.end([slot], at)
    return reduce(Record.add, other.notices.values(), record)


def _reason(error: KubeError) -> str:
    if error.denied_by_admission or "failed calling webhook" in str(error):
        return "admission"
    return "invalid" if error.status in {400, 413, 422} else error.kind or "other"


def _warn(old: Node | None, new: Node | None) -> None:
    if new and new.record_problem and not (old and old.record_problem):
        log.warning("unreadable record", node=new.name, error=str(new.record_problem))
