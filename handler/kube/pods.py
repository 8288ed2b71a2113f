"""The pods of the nodes being drained. No other pod is kept, and at rest nothing is watched.

Each node is listed once. One watch, which begins before any of those lists, brings the changes
for all of them: a watch for each node would cost a connection each in a storm.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from handler.core.pod import Pod
from handler.kube.client import Json, KubeClient, KubeError, Pool
from handler.kube.informer import Listeners, decoded
from handler.kube.pod_lists import PodLists
from handler.kube.watch import ChangeWatch
from handler.runtime.retry import Retry

PODS = "/api/v1/pods"


class NodePods:
    """A pod that has gone stays, as ended."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.by_uid: dict[str, Pod] = {}
        self.listed = False
        self.relist = asyncio.Event()
        self._changed = Listeners("pods", changed).tell
        self._listed_at = 0
        self._relisted = asyncio.Event()
        # The version at which each was last seen, in etcd's present history.
        self._seen_at: dict[str, int] = {}

    async def list_again(self, within: float) -> None:
        self._relisted.clear()
        self.relist.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                await self._relisted.wait()

    def take_gap(self, version: int) -> None:
        # Everything that we had seen came before it, unless etcd has been restored.
        if version < max(self._listed_at, *self._seen_at.values(), 0):
            self._listed_at, self._seen_at = 0, {}
        self.relist.set()

    def take_list(self, pods: list[Pod], version: int) -> None:
        present = {pod.uid for pod in pods}
        for uid, pod in self.by_uid.items():
            if uid not in present and self._seen_at.get(uid, 0) <= version:
                self.by_uid[uid] = replace(pod, ended=True)
        for pod in pods:
            if self._seen_at.get(pod.uid, 0) < pod.version:
                self.by_uid[pod.uid], self._seen_at[pod.uid] = pod, pod.version
        self._listed_at, self.listed = version, True
        self._relisted.set()
        self._changed()

    def take_change(self, pod: Pod) -> None:
        if pod.version > self._listed_at:
            self.by_uid[pod.uid], self._seen_at[pod.uid] = pod, pod.version
            self._changed()


class PodFeed:
    def __init__(self, kube: KubeClient, only: str = "") -> None:
        """With `only`, it watches just the pods of that node."""
        params = {"fieldSelector": f"spec.nodeName={only}"} if only else None
        self._followed: dict[str, list[NodePods]] = {}
        self.watch = ChangeWatch(kube, PODS, self._gap, self._changed, params)
        self._lists = PodLists(partial(list_pods, kube, pool=Pool.LIST), self.watch.latest)
        self.run = self.watch.run_on_demand
        # They hear of every pod while the watch runs; it is decoded only if its node is followed.
        self.listeners: Listeners[[Json, Pod | None, bool]] = Listeners("pods")
        self.gaps: Listeners[[]] = Listeners("pods")

    @asynccontextmanager
    async def follow(
        self, node: str, changed: Callable[[], None], urgency: float = math.inf
    ) -> AsyncIterator[NodePods]:
        """Nodes of the lowest `urgency` are listed first."""
        pods = NodePods(changed)
        if self.watch.synced.is_set():
            pods.relist.set()
        self._followed.setdefault(node, []).append(pods)
        try:
            with self.watch.needed():
                async with asyncio.TaskGroup() as tasks:
                    listing = self._list(node, pods, urgency)
                    lister = tasks.create_task(listing, name=f"pods of {node}")
                    yield pods
                    lister.cancel()
        finally:
            self._followed[node].remove(pods)
            if not self._followed[node]:
                del self._followed[node]

    def _gap(self, version: int) -> None:
        self._lists.heard(0)
        for followers in self._followed.values():
            for pods in followers:
                pods.take_gap(version)
        self.gaps.tell()

    def _changed(self, kind: str, item: Json) -> None:
        self._lists.heard(int(item["metadata"]["resourceVersion"]))
        pod = None
        if followers := self._followed.get(item["spec"].get("nodeName")):
            pod = read_pod(item)
            for pods in followers:
                pods.take_change(replace(pod, ended=True) if kind == "DELETED" else pod)
        self.listeners.tell(item, pod, kind == "DELETED")

    async def _list(self, node: str, pods: NodePods, urgency: float) -> None:
        retry = Retry("cannot list pods", node=node)
        while await pods.relist.wait():
            pods.relist.clear()
            pods.take_list(*await retry.call(lambda: self._lists.of(node, urgency), KubeError))


def read_pod(item: Json) -> Pod:
    """A pod that cannot be decoded is still known by name, so that it is told to stop."""
    for pod in decoded([item], Pod.from_object):
        return pod
    metadata, node = item["metadata"], item["spec"].get("nodeName", "")
    version = int(metadata["resourceVersion"])
    return Pod(metadata["namespace"], metadata["name"], metadata["uid"], version, node)


async def list_pods(
    kube: KubeClient, node: str, at_least: int = 0, pool: Pool = Pool.READ
) -> tuple[list[Pod], int]:
    """A node's pods, and the version at which they were so: the latest, unless one is given."""
    pods: list[Pod] = []
    version = 0
    # A node holds few pods, so they come in one answer.
    params = {"fieldSelector": f"spec.nodeName={node}", "limit": "0"}
    if at_least:
        params |= {"resourceVersion": str(at_least), "resourceVersionMatch": "NotOlderThan"}
    async for page in kube.pages(PODS, params, pool=pool):
        pods += map(read_pod, page["items"])
        version = int(page["metadata"]["resourceVersion"])
    return pods, version


async def list_replicas(kube: KubeClient, namespace: str, selector: str) -> list[Pod]:
    """From the API server's cache."""
    params = {"labelSelector": selector, "resourceVersion": "0"}
    pages = kube.pages(f"/api/v1/namespaces/{namespace}/pods", params)
    return [read_pod(item) async for page in pages for item in page["items"]]
