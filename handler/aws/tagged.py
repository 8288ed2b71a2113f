"""The instances that carry a tag."""

from typing import Any

from handler.aws.service import Aws


class Tagged:
    def __init__(self, aws: Aws) -> None:
        self._service = aws.service("ec2")

    async def instances(self, key: str) -> set[str]:
        found: set[str] = set()
        page: dict[str, Any] = {}
        while True:
            answer = await self._service.call(
                "DescribeInstances",
                timeout=15,
                Filters=[{"Name": "tag-key", "Values": [key]}],
                # An answer is parsed on the event loop, so it is kept short.
                MaxResults=100,
                **page,
            )
            for reservation in answer.get("Reservations", ()):
                found.update(instance["InstanceId"] for instance in reservation["Instances"])
            if not answer.get("NextToken"):
                return found
            page = {"NextToken": answer["NextToken"]}
