"""The SQS queue."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from handler.aws.errors import AwsError
from handler.aws.service import Aws

BATCH = 10
LONGEST_POLL = 20
MISSING_QUEUE = "MissingQueue"


@dataclass(frozen=True, slots=True)
class Message:
    id: str
    body: str
    receipt: str
    deliveries: int


class Queue:
    def __init__(self, aws: Aws, url: str) -> None:
        self._service = aws.service("sqs", endpoint_of(url))
        self.url = url
        self.fifo = url.endswith(".fifo")

    async def receive(self, wait: int, visibility: int) -> list[Message]:
        try:
            answer = await self._service.call(
                "ReceiveMessage",
                timeout=wait + 5,
                QueueUrl=self.url,
                MaxNumberOfMessages=BATCH,
                WaitTimeSeconds=wait,
                VisibilityTimeout=visibility,
                MessageSystemAttributeNames=["ApproximateReceiveCount"],
            )
        except AwsError as error:
            if "NonExistentQueue" in error.code or "QueueDoesNotExist" in error.code:
                raise AwsError(
                    f"the queue {self.url} does not exist: create it, "
                    "or correct SPOT_HANDLER_QUEUE_URL",
                    code=MISSING_QUEUE,
                ) from error
            raise
        return [
            Message(
                message["MessageId"],
                message.get("Body", ""),
                message["ReceiptHandle"],
                int(message.get("Attributes", {}).get("ApproximateReceiveCount", 1)),
            )
            for message in answer.get("Messages", ())
        ]

    async def delete(self, receipts: Sequence[str]) -> set[int]:
        """Returns the positions of the entries that are worth another try."""
        entries = [{"Id": str(i), "ReceiptHandle": receipt} for i, receipt in enumerate(receipts)]
        return _failed(
            await self._service.call(
                "DeleteMessageBatch", timeout=3, QueueUrl=self.url, Entries=entries
            )
        )

    async def hide(self, receipts: Sequence[tuple[str, int]]) -> set[int]:
        """Makes each message visible again after its seconds. Returns the same as `delete`."""
        entries = [
            {"Id": str(i), "ReceiptHandle": receipt, "VisibilityTimeout": seconds}
            for i, (receipt, seconds) in enumerate(receipts)
        ]
        return _failed(
            await self._service.call(
                "ChangeMessageVisibilityBatch", timeout=3, QueueUrl=self.url, Entries=entries
            )
        )

    async def has_dead_letter_queue(self) -> bool:
        answer = await self._service.call(
            "GetQueueAttributes", QueueUrl=self.url, AttributeNames=["RedrivePolicy"]
        )
        return bool(answer.get("Attributes", {}).get("RedrivePolicy"))


def endpoint_of(queue_url: str) -> str | None:
    """The SDK ignores a queue URL's host, which matters for a VPC endpoint or an emulator."""
    url = urlsplit(queue_url)
    host = url.hostname or ""
    configured = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL_SQS")
    if configured or (".amazonaws." in host and ".vpce." not in host):
        return None
    return f"{url.scheme}://{url.netloc}"


def _failed(answer: dict[str, Any]) -> set[int]:
    # A batch answers 200 even when entries fail. The sender's fault is an expired receipt.
    return {int(entry["Id"]) for entry in answer.get("Failed", ()) if not entry.get("SenderFault")}
