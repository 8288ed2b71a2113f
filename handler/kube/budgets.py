"""The disruption budgets, watched while any node is being drained."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

from handler.core.pod import Budget, Pod
from handler.kube.client import Json, KubeClient
from handler.kube.on_demand import OnDemand
from handler.kube.watch import Watch

BUDGETS = "/apis/policy/v1/poddisruptionbudgets"
_MOST_MATCHES = 20_000


class Budgets:
    def __init__(self, kube: KubeClient) -> None:
        self._kube = kube
        self._by_namespace: dict[str, dict[str, Budget]] = {}
        # The names of the budgets that select a set of labels, while no selector changes.
        self._matches: dict[tuple[str, tuple[tuple[str, str], ...]], list[str]] = {}
        self._listeners: set[Callable[[Budget | None], None]] = set()
        self._demand = OnDemand(self._watch)
        self.run = self._demand.run
        self.listed = False

    @contextmanager
    def listening(self, listener: Callable[[Budget | None], None]) -> Iterator[None]:
        """The listener gets a budget whose status has changed, or None if any selector has."""
        self._listeners.add(listener)
        try:
            with self._demand.needed():
                yield
        finally:
            self._listeners.discard(listener)

    def of(self, pod: Pod) -> tuple[Budget, ...]:
        budgets = self._by_namespace.get(pod.namespace)
        if not budgets:
            return ()
        key = pod.namespace, tuple(pod.labels.items())
        if key not in self._matches:
            if len(self._matches) >= _MOST_MATCHES:
                self._matches.clear()
            self._matches[key] = sorted(name for name, b in budgets.items() if b.selects(pod))
        return tuple(budgets[name] for name in self._matches[key])

    async def _watch(self) -> None:
        try:
            await Watch(self._kube, BUDGETS, self._listed, self._changed).run()
        finally:
            self._by_namespace, self._matches, self.listed = {}, {}, False

    async def _listed(self, objects: AsyncIterator[Json]) -> None:
        by_namespace: dict[str, dict[str, Budget]] = {}
        async for item in objects:
            budget = Budget.from_object(item)
            by_namespace.setdefault(budget.namespace, {})[budget.name] = budget
        self._by_namespace, self.listed = by_namespace, True
        self._tell(None)

    def _changed(self, kind: str, item: Json) -> None:
        budget = Budget.from_object(item)
        budgets = self._by_namespace.setdefault(budget.namespace, {})
        old = budgets.pop(budget.name, None)
        if kind != "DELETED":
            budgets[budget.name] = budget
        same_pods = kind != "DELETED" and old is not None and old.selector == budget.selector
        self._tell(budget if same_pods else None)

    def _tell(self, budget: Budget | None) -> None:
        if budget is None:
            self._matches.clear()
        for listener in self._listeners:
            listener(budget)
