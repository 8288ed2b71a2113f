"""The one error that leaves the AWS edge, and the table that makes it from the SDK's."""

import re
from typing import Literal

from botocore import exceptions

from handler.telemetry.logs import excerpt

Kind = Literal["unreachable", "throttled", "denied", "other"]
MISSING_QUEUE = "MissingQueue"

_THROTTLED = re.compile("Throttl|RequestLimitExceeded|TooManyRequests|ResourceContention|^429$")
_DENIED = re.compile("AccessDenied|UnauthorizedOperation|^403$")
_BAD_CREDENTIALS = re.compile(
    "InvalidClientTokenId|UnrecognizedClient|Signature|ExpiredToken|AuthFailure|InvalidSecurity"
    "|InvalidIdentityToken|InvalidToken|MissingAuthenticationToken"
)
_NO_QUEUE = re.compile("NonExistentQueue|QueueDoesNotExist")


class AwsError(Exception):
    """`forbidden`: the role lacks this right. Any other denial is of credentials, and may pass."""

    def __init__(
        self, message: str, kind: Kind = "other", code: str = "", *, forbidden: bool = False
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.code = code
        self.forbidden = forbidden


def translated(error: Exception, action: str, *, person: bool = False) -> AwsError:
    """`action` is as IAM names it. A `person` has other remedies than the daemon's role."""
    if isinstance(error, exceptions.ClientError):
        return _refusal(error, action, person=person)
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        remedy = (
            "set AWS_PROFILE, or log in"
            if person
            else "give the service account a role (IRSA or EKS Pod Identity), "
            "or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
        return AwsError(f"no AWS credentials: {remedy}", "denied", "NoCredentials")
    if isinstance(error, FileNotFoundError | PermissionError | exceptions.ProfileNotFound):
        return AwsError(f"cannot load AWS credentials: {error}", "denied", "NoCredentials")
    if isinstance(error, TimeoutError):
        return AwsError(f"{action} got no answer in time", "unreachable")
    unreachable = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    return AwsError(f"{action}: {excerpt(str(error))}", "unreachable" if unreachable else "other")


def _refusal(error: exceptions.ClientError, action: str, *, person: bool) -> AwsError:
    details = error.response.get("Error", {})
    code, text = str(details.get("Code") or ""), str(details.get("Message") or "")
    if of_role := error.operation_name.startswith("AssumeRole"):
        action = f"sts:{error.operation_name}"
    if _THROTTLED.search(code):
        return AwsError(f"{action} is throttled", "throttled", code)
    if _DENIED.search(code):
        # The batch forms are granted by the single ones.
        right = action.removesuffix("Batch")
        if code.lower().startswith("kms") or "perform: kms:" in text:
            sending = action == "sqs:SendMessage"
            right = f"kms:{'GenerateDataKey and kms:' if sending else ''}Decrypt on the queue's key"
        denied = f"you {right}" if person else f"{right}: allow it to this role"
        return AwsError(
            f"AWS denies {denied} ({excerpt(text)})", "denied", code, forbidden=not of_role
        )
    if _BAD_CREDENTIALS.search(code):
        # The text can quote the signed request, session token included.
        message = f"AWS rejects the credentials for {action} ({code})"
        return AwsError(message + (": log in again" if person else ""), "denied", code)
    if _NO_QUEUE.search(code):
        return AwsError("AWS knows no such queue", code=MISSING_QUEUE)
    # A proxy's answer may have nothing but a status.
    status = f"HTTP {error.response.get('ResponseMetadata', {}).get('HTTPStatusCode')}"
    return AwsError(
        f"{action}: {code or status}: {excerpt(text)}".removesuffix(": "), "other", code
    )
