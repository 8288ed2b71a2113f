"""The one error that leaves the AWS edge."""

from typing import Literal

Kind = Literal["unreachable", "throttled", "denied", "other"]


class AwsError(Exception):
    def __init__(self, message: str, kind: Kind = "other", code: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.code = code
