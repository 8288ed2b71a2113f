"""The fields that aws-node-termination-handler gives its templates, from our own types."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from handler.compat.templates.template import Template
from handler.compat.templates.times import Time
from handler.compat.templates.values import Labels, Strings, Struct
from handler.core.demand import Demand
from handler.core.node import Node
from handler.core.notice import Cause, Notice
from handler.core.record import Record
from handler.core.times import write_time

DEFAULT_TEMPLATE = (
    '{"text":"[NTH][Instance Interruption] EventID: {{ .EventID }} - Kind: {{ .Kind }}'
    " - Instance: {{ .InstanceID }} - Node: {{ .NodeName }} - Description: {{ .Description }}"
    ' - Start Time: {{ .StartTime }}"}'
)

# Each cause's Kind, the start of its EventID, and its Description.
_EVENTS = {
    Cause.SPOT: ("SPOT_ITN", "spot-itn-event", "AWS is reclaiming spot instance {}"),
    Cause.CAPACITY_RESERVATION: (
        "CAPACITY_RESERVATION",
        "capacity-reservation-event",
        "The Capacity Reservation of instance {} is ending",
    ),
    Cause.LIFECYCLE_HOOK: ("ASG_LIFECYCLE", "asg-lifecycle-term", "Auto Scaling is removing {}"),
    Cause.MAINTENANCE: (
        "SCHEDULED_EVENT",
        "aws-health-scheduled-change-event",
        "Maintenance is scheduled for instance {}",
    ),
    Cause.STATE_CHANGE: ("STATE_CHANGE", "ec2-state-change-event", "Instance {} is going down"),
    Cause.REBALANCE: (
        "REBALANCE_RECOMMENDATION",
        "rebalance-recommendation-event",
        "AWS recommends moving work off instance {}",
    ),
    Cause.DRAIN: ("DRAIN", "drain", "An operator is draining instance {}"),
    Cause.DRILL: ("DRILL", "drill", "A drill is rehearsing the loss of instance {}"),
    Cause.AUTOSCALER: ("AUTOSCALER", "autoscaler", "An autoscaler is removing instance {}"),
}
_METADATA_MONITORS = {
    Cause.SPOT: "SPOT_ITN_MONITOR",
    Cause.LIFECYCLE_HOOK: "ASG_LIFECYCLE_MONITOR",
    Cause.MAINTENANCE: "SCHEDULED_EVENT_MONITOR",
    Cause.REBALANCE: "REBALANCE_RECOMMENDATION_MONITOR",
}
_JSON_NAMES = {
    "AccountId": "accountId",
    "InstanceID": "instanceId",
    "InstanceLifeCycle": "instanceLifeCycle",
    "InstanceType": "instanceType",
    "PublicHostname": "publicHostname",
    "PublicIP": "publicIp",
    "LocalHostname": "localHostname",
    "LocalIP": "privateIp",
    "AvailabilityZone": "availabilityZone",
    "Region": "region",
}
_CAPACITY_LABELS = (
    "karpenter.sh/capacity-type",
    "eks.amazonaws.com/capacityType",
    "node.kubernetes.io/lifecycle",
)


@dataclass(frozen=True, slots=True)
class Source:
    """Where the notices come from, and what that tells of the instance."""

    queue_url: str = ""
    metadata_mode: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)


def event_of(
    node: Node,
    demand: Demand,
    source: Source,
    pods: Iterable[str] = (),
    verdict: tuple[str, str] = ("", ""),
) -> Struct:
    """`pods` are namespace/name. `verdict` is the outcome and its summary."""
    # A Node can be deleted just after its last notice was cancelled.
    gone = Notice(demand.cause, node.record.started or node.created)
    notice = next((notice for notice in demand.notices if notice.cause is demand.cause), gone)
    kind, prefix, _ = _EVENTS[notice.cause]
    metadata = _metadata(node, demand, source)
    window = source.metadata_mode and notice.cause is Cause.MAINTENANCE
    event: dict[str, Any] = {
        # The record keeps no message id. This is as unique, and the same on every replica.
        "EventID": f"{prefix}-{node.instance.removeprefix('i-')}{int(notice.issued):x}",
        "Kind": kind,
        "Monitor": _METADATA_MONITORS.get(notice.cause, "")
        if source.metadata_mode
        else "SQS_MONITOR",
        "Description": _description(node, notice),
        "State": "active" if window else "",
        "AutoScalingGroupName": next((each.group for each in demand.notices if each.group), ""),
        "NodeName": node.name,
        "NodeLabels": Labels(node.labels),
        "Pods": Strings(path.partition("/")[2] for path in sorted(set(pods))),
        "InstanceID": node.instance,
        "ProviderID": f"aws:///{metadata['AvailabilityZone']}/{node.instance}",
        "InstanceType": metadata["InstanceType"],
        "IsManaged": not source.metadata_mode,
        "StartTime": Time.at(_start(node, notice, source)),
        "EndTime": Time.at(notice.expires) if window and notice.expires else Time(),
        "NodeProcessed": True,
        "InProgress": True,
    }
    in_json = {_JSON_NAMES[name]: value for name, value in metadata.items()}
    # Go lists the two names that both parts have last.
    shared = {name: event[name] for name in ("InstanceID", "InstanceType")}
    whole = in_json | {name: value for name, value in event.items() if name not in shared} | shared
    parts = {"NodeMetadata": Struct(metadata, in_json), "InterruptionEvent": Struct(event, event)}
    ours = {"Outcome": verdict[0], "Summary": verdict[1]}
    return Struct(metadata | event | parts | ours, whole, printed=(*parts, *shared))


def _description(node: Node, notice: Notice) -> str:
    detail = f" ({notice.detail})" if notice.detail else ""
    deadline = f", deadline {write_time(int(notice.deadline))}" if notice.deadline else ""
    return _EVENTS[notice.cause][2].format(node.instance) + detail + deadline


def _start(node: Node, notice: Notice, source: Source) -> float:
    if notice.cause is Cause.MAINTENANCE:
        return node.record.started or notice.issued
    if notice.cause is Cause.SPOT and source.metadata_mode:
        return notice.deadline or notice.issued
    return notice.issued


def _metadata(node: Node, demand: Demand, source: Source) -> dict[str, str]:
    labels = node.labels
    capacity = next((labels[key] for key in _CAPACITY_LABELS if key in labels), "")
    spot = any(notice.cause in {Cause.SPOT, Cause.REBALANCE} for notice in demand.notices)
    account = re.search(r"/(\d{12})/", source.queue_url)
    region = re.search(r"\b[a-z]{2,4}(?:-[a-z]+)+-\d+(?=\.)", source.queue_url)
    known = {
        "AccountId": account[1] if account else "",
        "InstanceID": node.instance,
        "InstanceLifeCycle": "spot" if spot else capacity.lower().replace("_", "-"),
        "InstanceType": labels.get("node.kubernetes.io/instance-type", ""),
        "LocalHostname": labels.get("kubernetes.io/hostname", ""),
        "LocalIP": node.address,
        "AvailabilityZone": labels.get("topology.kubernetes.io/zone", ""),
        "Region": labels.get("topology.kubernetes.io/region", region[0] if region else ""),
    }
    return {name: source.metadata.get(name) or known.get(name, "") for name in _JSON_NAMES}


def example_event() -> Struct:
    """A spot interruption, to try templates on."""
    instance, issued = "i-0123456789abcdef0", 1_772_445_600
    node = Node(
        name="ip-10-0-1-2.ec2.internal",
        uid="",
        version=1,
        created=0,
        instance=instance,
        labels={
            "kubernetes.io/hostname": "ip-10-0-1-2.ec2.internal",
            "node.kubernetes.io/instance-type": "m5.large",
            "topology.kubernetes.io/zone": "us-east-1a",
        },
        taints=(),
        unschedulable=True,
        ready=True,
        boot_id="",
        address="10.0.1.2",
        record=Record(instance),
    )
    notice = Notice(Cause.SPOT, issued, issued + 120, group="workers", detail="terminate")
    demand = Demand(
        (notice,),
        Cause.SPOT,
        issued + 120,
        sudden=True,
        cordons=True,
        evicts=True,
        stops_agents=True,
    )
    source = Source("https://sqs.us-east-1.amazonaws.com/123456789012/spot-handler")
    pods = ("shop/web-1", "shop/web-2", "shop/worker-1")
    return event_of(node, demand, source, pods, ("clean", "clean"))


def event_template(text: str, name: str = "the webhook template") -> Template:
    """Raises TemplateError unless every branch is sound and it runs on the example."""
    example = example_event()
    template = Template(text, example, name)
    template.render(example)
    return template
