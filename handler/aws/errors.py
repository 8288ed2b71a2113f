"""The one error that leaves the AWS edge."""

from typing import Literal

Kind = Literal["unreachable", "throttled", "denied", "other"]


class AwsError(Exception):
    """`forbidden`: the role lacks this right. Any other denial is of credentials, and may pass."""

    def __init__(
        self, message: str, kind: Kind = "other", code: str = "", *, forbidden: bool = False
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.code = code
        self.forbidden = forbidden
