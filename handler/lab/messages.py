"""The bodies that AWS sends. Times are seconds since the epoch, and default to now."""

import json
import time
import uuid
from datetime import UTC, datetime
from email.utils import formatdate
from typing import Any

Message = dict[str, Any]

ACCOUNT = "123456789012"
REGION = "us-east-1"
WARNING_SECONDS = 120


def timestamp(at: float | None = None, timespec: str = "seconds") -> str:
    moment = datetime.fromtimestamp(time.time() if at is None else at, UTC)
    return moment.isoformat(timespec=timespec).replace("+00:00", "Z")


def event(
    source: str, detail_type: str, detail: Message, resources: list[str], at: float | None = None
) -> Message:
    """EventBridge's envelope. Its time has whole seconds, rounded down."""
    return {
        "version": "0",
        "id": str(uuid.uuid4()),
        "detail-type": detail_type,
        "source": source,
        "account": ACCOUNT,
        "time": timestamp(at),
        "region": REGION,
        "resources": resources,
        "detail": detail,
    }


def via_sns(message: Message) -> Message:
    return {
        "Type": "Notification",
        "MessageId": str(uuid.uuid4()),
        "TopicArn": f"arn:aws:sns:{REGION}:{ACCOUNT}:notices",
        "Message": json.dumps(message),
        "Timestamp": timestamp(timespec="milliseconds"),
        "SignatureVersion": "1",
        "Signature": "dW5zaWduZWQ=",
    }


def _ec2_event(detail_type: str, instance_id: str, detail: Message, at: float | None) -> Message:
    arn = f"arn:aws:ec2:{REGION}:{ACCOUNT}:instance/{instance_id}"
    return event("aws.ec2", detail_type, {"instance-id": instance_id, **detail}, [arn], at)


def spot_warning(
    instance_id: str,
    *,
    action: str = "terminate",
    seconds_left: float = WARNING_SECONDS,
    at: float | None = None,
) -> Message:
    """A warning sent at `at`, or else so long ago that `seconds_left` of it remain."""
    if at is None:
        at = time.time() + seconds_left - WARNING_SECONDS
    detail = {"instance-action": action}
    return _ec2_event("EC2 Spot Instance Interruption Warning", instance_id, detail, at)


def deadline_of(warning: Message) -> float:
    """When the machine of a spot or Capacity Reservation warning goes."""
    if stated := warning["detail"].get("instance-termination-time"):
        return datetime.fromisoformat(stated).timestamp()
    lead = 0 if warning["detail"]["instance-action"] == "hibernate" else WARNING_SECONDS
    return datetime.fromisoformat(warning["time"]).timestamp() + lead


def rebalance_recommendation(instance_id: str, *, at: float | None = None) -> Message:
    return _ec2_event("EC2 Instance Rebalance Recommendation", instance_id, {}, at)


def state_change(
    instance_id: str, state: str = "shutting-down", *, at: float | None = None
) -> Message:
    return _ec2_event("EC2 Instance State-change Notification", instance_id, {"state": state}, at)


def reservation_warning(
    instance_id: str, *, seconds_left: float = WARNING_SECONDS, at: float | None = None
) -> Message:
    detail = {
        "instance-action": "terminate",
        "instance-termination-time": timestamp(time.time() + seconds_left),
        "azId": "use1-az1",
    }
    detail_type = "EC2 Capacity Reservation Instance Interruption Warning"
    return _ec2_event(detail_type, instance_id, detail, at)


def capacity_block_expiration(*, at: float | None = None) -> Message:
    reservation = "cr-0123456789abcdef0"
    detail = {"capacity-reservation-id": reservation, "end-date": timestamp(time.time() + 2400)}
    arn = f"arn:aws:ec2:{REGION}:{ACCOUNT}:capacity-reservation/{reservation}"
    return event("aws.ec2", "Capacity Block Expiration Warning", detail, [arn], at)


def scheduled_change(
    *instance_ids: str,
    starts_in: float,
    lasts: float = 7200,
    code: str = "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED",
    status: str = "upcoming",
    name: str = "1",
    at: float | None = None,
) -> Message:
    """An AWS Health event. One with the same `code` and `name` is an update of it."""
    now = time.time()
    detail = {
        "eventArn": f"arn:aws:health:{REGION}::event/EC2/{code}/{code}_{name}",
        "service": "EC2",
        "eventTypeCode": code,
        "eventTypeCategory": "scheduledChange",
        "eventScopeCode": "ACCOUNT_SPECIFIC",
        "startTime": formatdate(now + starts_in, usegmt=True),
        "endTime": formatdate(now + starts_in + lasts, usegmt=True),
        "lastUpdatedTime": formatdate(now if at is None else at, usegmt=True),
        "statusCode": status,
        "eventRegion": REGION,
        "affectedEntities": [{"entityValue": instance_id} for instance_id in instance_ids],
        "affectedAccount": ACCOUNT,
        "page": "1",
        "totalPages": "1",
    }
    return event("aws.health", "AWS Health Event", detail, list(instance_ids), at)


def _group_arn(group: str) -> str:
    identifier = uuid.uuid5(uuid.NAMESPACE_OID, group)
    return (
        f"arn:aws:autoscaling:{REGION}:{ACCOUNT}:autoScalingGroup:{identifier}"
        f":autoScalingGroupName/{group}"
    )


def lifecycle_event(detail: Message, at: float | None = None) -> Message:
    verb = "launch" if detail["LifecycleTransition"].endswith("LAUNCHING") else "terminate"
    arn = _group_arn(detail["AutoScalingGroupName"])
    return event("aws.autoscaling", f"EC2 Instance-{verb} Lifecycle Action", detail, [arn], at)


def from_auto_scaling(fields: Message, at: float | None = None) -> Message:
    """What a hook sends straight to its queue or topic."""
    return {
        "Service": "AWS Auto Scaling",
        "Time": timestamp(at, "milliseconds"),
        "RequestId": str(uuid.uuid4()),
        "AccountId": ACCOUNT,
        **fields,
    }


def hook_test_notification(group: str = "workers") -> Message:
    return from_auto_scaling(
        {
            "Event": "autoscaling:TEST_NOTIFICATION",
            "AutoScalingGroupName": group,
            "AutoScalingGroupARN": _group_arn(group),
        }
    )
