"""Builders of Kubernetes objects. A workload's pods are labelled `app=<its name>`."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from handler.lab.messages import REGION, timestamp

Object = dict[str, Any]

IMAGE = "lab.invalid/busybox:1"
ZONE = f"{REGION}a"
HOSTNAME_LABEL = "kubernetes.io/hostname"

# How a pod behaves under a stand-in kubelet: seconds, or "inf" for never.
START_SECONDS = "lab.spot-handler/start-seconds"
RUN_SECONDS = "lab.spot-handler/run-seconds"
SHUTDOWN_SECONDS = "lab.spot-handler/shutdown-seconds"
NEVER = float("inf")


@dataclass(frozen=True)
class Node:
    name: str
    instance_id: str


class PodOptions(TypedDict, total=False):
    namespace: str
    node: Node  # a bare pod is bound to it; a controller's pods prefer it
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    finalizers: list[str]
    grace: int
    start: float  # from binding to Ready
    run: float  # from Ready until it finishes by itself
    shutdown: float  # from SIGTERM to its exit
    tolerate_all: bool
    priority_class: str
    container: Object  # laid over the one container
    spec: Object  # laid over the pod's spec


def new_instance_id() -> str:
    return f"i-0{uuid.uuid4().hex[:16]}"


def provider_id(instance_id: str, zone: str = ZONE) -> str:
    return f"aws:///{zone}/{instance_id}"


def ready_condition(status: str) -> Object:
    return {"type": "Ready", "status": status, "lastTransitionTime": timestamp()}


def is_ready(node_or_pod: Object) -> bool:
    conditions = node_or_pod["status"].get("conditions", [])
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def node(
    name: str,
    instance_id: str,
    *,
    zone: str = ZONE,
    labels: Mapping[str, str] | None = None,
    ready: str = "True",
    spec: Object | None = None,
) -> Object:
    room = {"cpu": "64", "memory": "256Gi", "pods": "110"}
    standard_labels = {
        HOSTNAME_LABEL: name,
        "kubernetes.io/os": "linux",
        "node.kubernetes.io/instance-type": "m5.large",
        "topology.kubernetes.io/region": REGION,
        "topology.kubernetes.io/zone": zone,
    }
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {**standard_labels, **(labels or {})}},
        "spec": {"providerID": provider_id(instance_id, zone), **(spec or {})},
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [ready_condition(ready)],
            "nodeInfo": {"bootID": str(uuid.uuid4())},
        },
    }


def pod(name: str, **options: Unpack[PodOptions]) -> Object:
    template = _template(name, options)
    if "node" in options:
        template["spec"]["nodeName"] = options["node"].name
    bare = _object("v1", "Pod", name, options.get("namespace"), template["spec"])
    bare["metadata"] |= template["metadata"]
    return bare


def deployment(name: str, replicas: int = 1, **options: Unpack[PodOptions]) -> Object:
    return _controller("apps/v1", "Deployment", name, options, replicas=replicas)


def stateful_set(name: str, replicas: int = 1, **options: Unpack[PodOptions]) -> Object:
    spec = {"replicas": replicas, "serviceName": name, "podManagementPolicy": "Parallel"}
    return _controller("apps/v1", "StatefulSet", name, options, **spec)


def daemon_set(name: str, **options: Unpack[PodOptions]) -> Object:
    return _controller("apps/v1", "DaemonSet", name, options)


def job(name: str, **options: Unpack[PodOptions]) -> Object:
    built = _controller("batch/v1", "Job", name, options)
    del built["spec"]["selector"]  # the API server makes a Job's
    built["spec"]["template"]["spec"].setdefault("restartPolicy", "Never")
    return built


def budget(
    name: str,
    *,
    min_available: int | str | None = None,
    max_unavailable: int | str | None = None,
    selector: Mapping[str, str] | None = None,
    namespace: str | None = None,
    spec: Object | None = None,
) -> Object:
    """Covers the workload of the same name, unless a selector is given."""
    limits = {"minAvailable": min_available, "maxUnavailable": max_unavailable}
    whole = {
        "selector": {"matchLabels": {"app": name} if selector is None else dict(selector)},
        **{key: limit for key, limit in limits.items() if limit is not None},
        **(spec or {}),
    }
    return _object("policy/v1", "PodDisruptionBudget", name, namespace, whole)


def service(name: str, port: int = 80, *, namespace: str | None = None) -> Object:
    spec = {"selector": {"app": name}, "ports": [{"port": port}]}
    return _object("v1", "Service", name, namespace, spec)


def _object(version: str, kind: str, name: str, namespace: str | None, spec: Object) -> Object:
    metadata = {"name": name, "namespace": namespace} if namespace else {"name": name}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _controller(version: str, kind: str, name: str, options: PodOptions, **spec: Any) -> Object:
    template = _template(name, options)
    if "node" in options:
        term = {"key": HOSTNAME_LABEL, "operator": "In", "values": [options["node"].name]}
        preference = {"weight": 100, "preference": {"matchExpressions": [term]}}
        template["spec"]["affinity"] = {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}
        }
    selector = {"matchLabels": {"app": template["metadata"]["labels"]["app"]}}
    whole = {"selector": selector, "template": template, **spec}
    return _object(version, kind, name, options.get("namespace"), whole)


def _template(name: str, options: PodOptions) -> Object:
    if unknown := options.keys() - PodOptions.__annotations__.keys():
        raise TypeError(f"a pod has no option {', '.join(sorted(unknown))}")
    timings = {
        START_SECONDS: options.get("start"),
        RUN_SECONDS: options.get("run"),
        SHUTDOWN_SECONDS: options.get("shutdown"),
    }
    metadata = {
        "labels": {"app": name, **options.get("labels", {})},
        "annotations": {
            **{key: str(seconds) for key, seconds in timings.items() if seconds is not None},
            **options.get("annotations", {}),
        },
        "finalizers": options.get("finalizers"),
    }
    spec = {
        "containers": [{"name": "main", "image": IMAGE, **options.get("container", {})}],
        "terminationGracePeriodSeconds": options.get("grace", 30),
        "automountServiceAccountToken": False,
        "priorityClassName": options.get("priority_class"),
        "tolerations": [{"operator": "Exists"}] if options.get("tolerate_all") else None,
        **options.get("spec", {}),
    }
    return {"metadata": metadata, "spec": spec}
