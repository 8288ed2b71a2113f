"""What EC2 knows of an instance."""

from collections.abc import Mapping
from dataclasses import dataclass

from handler.aws.batching import Batcher
from handler.aws.service import Aws


@dataclass(frozen=True, slots=True)
class Instance:
    state: str
    tags: Mapping[str, str]

    @property
    def up(self) -> bool:
        return self.state in {"pending", "running"}

    @property
    def down(self) -> bool:
        """Nothing runs on it. That is not yet so while it is stopping or shutting down."""
        return self.state in {"stopped", "terminated"}


class Ec2:
    def __init__(self, aws: Aws) -> None:
        self._service = aws.service("ec2")
        self._batcher = Batcher(self._describe, 200)

    async def instance(self, instance: str) -> Instance | None:
        """None if EC2 does not know it: another account's, or terminated an hour ago."""
        return await self._batcher.ask(instance)

    async def _describe(self, instances: list[str]) -> dict[str, Instance]:
        # By filter, since one unknown id among InstanceIds fails the whole call.
        answer = await self._service.call(
            "DescribeInstances", timeout=15, Filters=[{"Name": "instance-id", "Values": instances}]
        )
        return {
            found["InstanceId"]: Instance(
                found["State"]["Name"],
                {tag["Key"]: tag.get("Value", "") for tag in found.get("Tags", ())},
            )
            for reservation in answer.get("Reservations", ())
            for found in reservation.get("Instances", ())
        }
