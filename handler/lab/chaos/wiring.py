"""What lies between one replica and the world, and what is wrong inside it."""

import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from handler.lab.cluster import Cluster
from handler.lab.daemon import Daemon
from handler.lab.proxy import Harm, Proxy


@dataclass(frozen=True)
class Wires:
    cluster: Cluster
    kube: Proxy
    # SQS and EC2.
    cloud: Proxy
    autoscaling: Proxy

    @classmethod
    @asynccontextmanager
    async def start(cls, cluster: Cluster, seed: int = 0) -> AsyncIterator["Wires"]:
        plane = cluster.control_plane
        async with (
            Proxy.start(plane.url, plane.certificates, seed) as kube,
            Proxy.start(cluster.cloud.url, seed=seed) as cloud,
            Proxy.start(cluster.autoscaling.url, seed=seed) as autoscaling,
        ):
            yield cls(cluster, kube, cloud, autoscaling)

    async def start_daemon(
        self, env: Mapping[str, str | None] | None = None, **options: Any
    ) -> Daemon:
        """As `Cluster.start_daemon`, behind these proxies."""
        endpoints = {
            "AWS_ENDPOINT_URL": self.cloud.url,
            "AWS_ENDPOINT_URL_AUTO_SCALING": self.autoscaling.url,
        }
        return await self.cluster.start_daemon(
            api_server=self.kube.url, env={**endpoints, **(env or {})}, **options
        )

    @contextmanager
    def aws_fault(self, harm: Harm) -> Iterator[None]:
        with ExitStack() as faults:
            for proxy in (self.cloud, self.autoscaling):
                faults.enter_context(proxy.fault(harm))
            yield


def tampered(cluster: Cluster, *, skew: float = 0, bugs: bool = False) -> dict[str, str]:
    """The environment of a daemon whose clock is `skew` seconds ahead, or with planted bugs."""
    code = f"import time\nreal = time.time\ntime.time = lambda: real() + {skew}\n"
    if bugs:
        code += "from handler.lab.chaos.planted import plant\nplant()\n"
    directory = cluster.lab.directory / f"site-{uuid.uuid4().hex[:8]}"
    directory.mkdir()
    (directory / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(directory)}
