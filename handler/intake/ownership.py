"""Whose instance it is, when no Node says so."""

from enum import Enum, auto

from handler.aws.ec2 import Ec2
from handler.settings import Settings

_CLUSTER_TAG = "kubernetes.io/cluster/"


class Proof(Enum):
    OURS = auto()
    # It is tagged for another cluster.
    THEIRS = auto()
    NONE = auto()


class Ownership:
    def __init__(self, settings: Settings, ec2: Ec2) -> None:
        self._ec2 = ec2
        self._cluster_tag = settings.cluster_name and _CLUSTER_TAG + settings.cluster_name
        # With a node selector, the cluster's other pools belong to another handler.
        self._whole_cluster = not settings.node_selector
        key, _, value = settings.owner_tag.partition("=")
        self._key, self._value = key.strip(), value.strip()

    async def proof(self, instance: str) -> Proof:
        """Raises AwsError if EC2 cannot be asked."""
        found = await self._ec2.instance(instance) if self._cluster_tag or self._key else None
        if found is None:
            return Proof.NONE
        clusters = {key for key in found.tags if key.startswith(_CLUSTER_TAG)}
        # Every cluster of an account may use the same owner tag.
        if self._cluster_tag and clusters and self._cluster_tag not in clusters:
            return Proof.THEIRS
        if self._key in found.tags and self._value in {"", found.tags[self._key]}:
            return Proof.OURS
        return Proof.OURS if self._whole_cluster and self._cluster_tag in clusters else Proof.NONE
