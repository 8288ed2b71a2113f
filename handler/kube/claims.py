"""What we read of a PersistentVolumeClaim."""

from dataclasses import dataclass

from handler.kube.client import KubeClient
from handler.kube.lookup import find

_MANY_NODES = frozenset({"ReadWriteMany", "ReadOnlyMany"})


@dataclass(frozen=True, slots=True)
class Claim:
    volume: str = ""
    many_nodes: bool = False


async def read_claim(kube: KubeClient, namespace: str, name: str) -> Claim:
    """A claim that does not exist has no volume."""
    found = await find(kube, f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}")
    spec = found["spec"] if found else {}
    return Claim(spec.get("volumeName", ""), bool(_MANY_NODES & set(spec.get("accessModes", ()))))
