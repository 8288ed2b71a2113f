"""What we keep of a pod and of a disruption budget."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from handler.core.node import TAINT
from handler.core.selector import Selector
from handler.core.times import read_duration, read_time, read_timestamp

SYSTEM_CRITICAL = 2_000_000_000
_LONGEST_GRACE = 365 * 86400
_CHARGE_HOLDS = 90.0
_OURS = "spot-handler/"
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
_OF_ONE_POD = re.compile(r"(-hash|pod-name|-index|generation)$|^(topology\.|spot-handler/)")
PLACEHOLDER_PRIORITY = -5
DELETION_REASON = "DeletionBySpotHandler"
_PLACEMENT = (
    "nodeSelector",
    "affinity",
    "topologySpreadConstraints",
    "resourceClaims",
    "schedulingGates",
)
YES = frozenset({"true", "yes", "on", "always"})
# The access modes of a claim that two nodes can mount at once.
MANY_NODES = frozenset({"ReadWriteMany", "ReadOnlyMany"})


@dataclass(frozen=True, slots=True)
class Owner:
    kind: str
    name: str
    uid: str


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    version: int = 0
    node: str = ""
    created: float = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    # Our own annotations, or labels of the same names, without their prefix.
    wishes: Mapping[str, str] = field(default_factory=dict)
    owner: Owner | None = None
    mirror: bool = False
    priority: int = 0
    grace: int = 30
    tolerations: tuple[Mapping[str, Any], ...] = ()
    images: tuple[str, ...] = ()
    # The names of its PersistentVolumeClaims.
    claims: tuple[str, ...] = ()
    # As written, the requests that add up to what it takes while it runs.
    requests: tuple[Mapping[str, str], ...] = ()
    ready: bool = True
    pending: bool = False
    # Nothing of it runs any more, though a finalizer may keep the object.
    ended: bool = False
    # Once it is being deleted: when its grace period runs out, and how long that period is.
    killed_at: float | None = None
    granted: int | None = None
    # It is being deleted because the eviction API let it go.
    evicted: bool = False
    disruption_target: bool = False
    # Its containers are not restarted for ever, as a Job's are not.
    completes: bool = False
    # The annotation with which it tells autoscalers to leave it alone.
    do_not_disrupt: str = ""
    # As `requests`, for the time of each init container.
    init_requests: tuple[tuple[Mapping[str, str], ...], ...] = ()
    # What in its spec narrows the choice of a node, by the spec's own keys.
    placement: Mapping[str, Any] = field(default_factory=dict)
    # When it last became Ready, or ceased to be.
    ready_changed: float = 0
    # Its phase is Succeeded or Failed.
    finished: bool = False
    # The start of its name as its controller gave it, before the API server cut it.
    generate_name: str = ""
    # It has the condition that we set before a delete, so some leader's delete may be on its way.
    marked_by_us: bool = False

    @classmethod
    def from_object(cls, pod: Mapping[str, Any]) -> Self:
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
        labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
        owner = next((o for o in metadata.get("ownerReferences", ()) if o.get("controller")), None)
        *init_requests, requests = _requests(spec)
        granted, finished = metadata.get("deletionGracePeriodSeconds"), _finished(status)
        conditions = {c["type"] for c in status.get("conditions") or () if c["status"] == "True"}
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            version=int(metadata["resourceVersion"]),
            node=spec.get("nodeName", ""),
            created=read_timestamp(metadata["creationTimestamp"]),
            labels=labels,
            wishes={
                key.removeprefix(_OURS): value[:64].strip().strip("\"'").lower()
                for key, value in (*labels.items(), *annotations.items())
                if key.startswith(_OURS)
            },
            owner=Owner(owner["kind"], owner["name"], owner["uid"]) if owner else None,
            mirror="kubernetes.io/config.mirror" in annotations,
            priority=spec.get("priority") or 0,
            grace=min(max(spec.get("terminationGracePeriodSeconds", 30), 0), _LONGEST_GRACE),
            tolerations=tuple(spec.get("tolerations") or ()),
            images=tuple(container.get("image", "") for container in spec["containers"]),
            claims=tuple(_claims(metadata["name"], spec.get("volumes") or ())),
            requests=requests,
            init_requests=tuple(init_requests),
            placement=_placement(spec),
            ready_changed=_ready_changed(status),
            finished=finished,
            marked_by_us=any(
                each.get("reason") == DELETION_REASON for each in status.get("conditions") or ()
            ),
            generate_name=metadata.get("generateName", ""),
            ready="Ready" in conditions,
            pending=status.get("phase") == "Pending",
            # The kubelet confirms an end by deleting the pod with no grace.
            ended=granted == 0 or finished,
            killed_at=_killed_at(metadata.get("deletionTimestamp")),
            granted=granted,
            evicted=_evicted(metadata, status),
            completes=spec.get("restartPolicy", "Always") != "Always",
            do_not_disrupt=_do_not_disrupt(annotations),
            disruption_target="DisruptionTarget" in conditions,
        )

    @property
    def path(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def deleted_by_us(self) -> bool:
        return self.marked_by_us and self.granted is not None

    @property
    def finished_by_itself(self) -> bool:
        return self.finished and self.killed_at is None and not self.disruption_target

    @property
    def of_daemon_set(self) -> bool:
        # OpenKruise's kind has the same name; Datadog's has its own.
        return self.owner is not None and self.owner.kind in {
            "DaemonSet",
            "ExtendedDaemonSetReplicaSet",
        }

    @property
    def serves(self) -> bool:
        return self.ready and self.killed_at is None and not self.ended

    @property
    def placeholder(self) -> bool:
        return self.priority == PLACEHOLDER_PRIORITY and "placeholder" in self.wishes

    @property
    def shutdown_time(self) -> float:
        """How long it needs to stop: its grace period, unless it says that less will do."""
        if text := self.wishes.get("shutdown-time"):
            with suppress(ValueError):
                if (seconds := read_duration(text)) >= 0:
                    return min(seconds, self.grace)
        return self.grace

    @property
    def critical(self) -> bool:
        return self.priority >= SYSTEM_CRITICAL

    @property
    def protects_budget(self) -> bool:
        return self.wishes.get("override-budget") in {"never", "false", "no"}

    @property
    def replica_labels(self) -> dict[str, str]:
        """Those that it shares with the pods of its workload, of any revision."""
        return {key: value for key, value in self.labels.items() if not _OF_ONE_POD.search(key)}

    @property
    def replica_selector(self) -> str:
        return ",".join(sorted(f"{key}={value}" for key, value in self.replica_labels.items()))

    @property
    def asks_to_finish(self) -> bool:
        asked = self.wishes.get("finish")
        return self.completes and (asked in YES if asked else bool(self.do_not_disrupt))

    def tolerates(self, key: str = TAINT, value: str = "", effect: str = "NoSchedule") -> bool:
        return any(
            toleration.get("effect", "") in {"", effect}
            and toleration.get("key", "") in {"", key}
            and (toleration.get("operator") == "Exists" or toleration.get("value", "") == value)
            for toleration in self.tolerations
        )


def _do_not_disrupt(annotations: Mapping[str, str]) -> str:
    if annotations.get(_SAFE_TO_EVICT, "").strip().lower() == "false":
        return _SAFE_TO_EVICT
    # Karpenter also takes a duration.
    marked = annotations.get(_DO_NOT_DISRUPT, "false").strip().lower() not in {"false", ""}
    return _DO_NOT_DISRUPT if marked else ""


def _placement(spec: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: spec[key] for key in _PLACEMENT if spec.get(key)}
    if any(port.get("hostPort") for each in spec["containers"] for port in each.get("ports", ())):
        found["hostPort"] = True
    if spec.get("preemptionPolicy") == "Never":
        found["preemptionPolicy"] = "Never"
    return found


def _requests(spec: Mapping[str, Any]) -> list[tuple[Mapping[str, str], ...]]:
    """During each init container, and then while it runs, as the scheduler counts them."""
    whole = (spec.get("resources") or {}).get("requests") or {}

    def of(container: Mapping[str, Any]) -> Mapping[str, str]:
        own: Mapping[str, str] = container.get("resources", {}).get("requests") or {}
        # What the pod requests as a whole takes the place of its containers' requests.
        return {k: v for k, v in own.items() if k not in whole} if whole else own

    stages, lasting = [], [whole, spec.get("overhead")]
    for container in spec.get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            lasting.append(of(container))
        else:
            stages.append([of(container), *lasting])
    stages.append([*map(of, spec["containers"]), *lasting])
    return [tuple(filter(None, stage)) for stage in stages]


def _ready_changed(status: Mapping[str, Any]) -> float:
    ready = (each for each in status.get("conditions") or () if each["type"] == "Ready")
    return next((read_timestamp(each.get("lastTransitionTime")) for each in ready), 0)


def _finished(status: Mapping[str, Any]) -> bool:
    # A native sidecar can outlive the containers that decide the phase.
    return status.get("phase") in {"Succeeded", "Failed"} and not any(
        "running" in (container.get("state") or {})
        for container in status.get("initContainerStatuses") or ()
    )


def _evicted(metadata: Mapping[str, Any], status: Mapping[str, Any]) -> bool:
    """The eviction API also marks a pod that a delete has reached first, which does not count."""
    if killed_at := _killed_at(metadata.get("deletionTimestamp")):
        deleted_at = killed_at - (metadata.get("deletionGracePeriodSeconds") or 0)
        for condition in status.get("conditions") or ():
            if condition.get("reason") == "EvictionByEvictionAPI":
                return (_killed_at(condition.get("lastTransitionTime")) or 0) <= deleted_at
    return False


def _killed_at(timestamp: str | None) -> float | None:
    try:
        return None if timestamp is None else read_time(timestamp)
    except ValueError:
        # A tenant can ask for a grace period of millennia.
        return float("inf")


def _claims(pod: str, volumes: Any) -> list[str]:
    return [
        f"{pod}-{v['name']}" if "ephemeral" in v else v["persistentVolumeClaim"]["claimName"]
        for v in volumes
        if "ephemeral" in v or "persistentVolumeClaim" in v
    ]


@dataclass(frozen=True, slots=True)
class Budget:
    namespace: str
    name: str
    version: int = 0
    # None selects no pod.
    selector: Selector | None = None
    room: int = 0
    healthy: int = 0
    desired: int = 0
    expected: int = 0
    spares_unready: bool = True
    # False until the disruption controller has seen the latest spec.
    current: bool = True
    # By pod name, when an eviction took its room. The entry goes once the pod is being deleted.
    charged: Mapping[str, float] = field(default_factory=dict)
    # The disruption controller cannot compute it, so it allows nothing.
    sync_failed: bool = False

    @classmethod
    def from_object(cls, budget: Mapping[str, Any]) -> Self:
        metadata, spec, status = budget["metadata"], budget["spec"], budget.get("status") or {}
        selector = spec.get("selector")
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            version=int(metadata["resourceVersion"]),
            selector=None if selector is None else Selector.from_object(selector),
            room=status.get("disruptionsAllowed", 0),
            healthy=status.get("currentHealthy", 0),
            desired=status.get("desiredHealthy", 0),
            expected=status.get("expectedPods", 0),
            spares_unready=spec.get("unhealthyPodEvictionPolicy") != "AlwaysAllow",
            current=status.get("observedGeneration", 0) >= metadata.get("generation", 0),
            charged={
                name: read_timestamp(at) for name, at in (status.get("disruptedPods") or {}).items()
            },
            sync_failed=any(
                c.get("reason") == "SyncFailed" for c in status.get("conditions") or ()
            ),
        )

    @property
    def path(self) -> str:
        return f"{self.namespace}/{self.name}"

    def selects(self, pod: Pod) -> bool:
        return (
            pod.namespace == self.namespace
            and self.selector is not None
            and self.selector.matches(pod.labels)
        )

    def has_charged(self, pod: Pod, now: float) -> bool:
        """Whether an eviction of this pod was granted, and then cut off before its delete.

        The API server refuses a second one until the entry lapses, two minutes later.
        """
        at = self.charged.get(pod.name, -math.inf)
        # An entry from before the pod is a namesake's.
        return pod.created < at and now - at < _CHARGE_HOLDS

    def exempts(self, pod: Pod) -> bool:
        """Whether the eviction API lets this pod go without taking room."""
        return pod.pending or (
            not pod.ready and (not self.spares_unready or self.healthy >= self.desired > 0)
        )

    def allows(self, pod: Pod) -> bool:
        return self.exempts(pod) or (self.current and self.room > 0)


def refusing(pod: Pod, budgets: Sequence[Budget]) -> tuple[Budget, ...]:
    """Those of the pod's budgets that would refuse its eviction now. Two always do."""
    if pod.pending:
        return ()
    return tuple(budget for budget in budgets if len(budgets) > 1 or not budget.allows(pod))
