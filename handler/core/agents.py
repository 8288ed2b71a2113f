"""Which DaemonSet pods are stopped, and in what order."""

import re
from dataclasses import dataclass

from handler.core.pod import Pod
from handler.core.policy import Policy

FIRST, MIDDLE, LAST = 10, 50, 90
_STOP = frozenset({"stop", "true", "yes"})
_KEEP = frozenset({"keep", "false", "no"})


def _any_of(*names: str) -> re.Pattern[str]:
    """Matches whole words of a name, so that a Helm release's prefix does not hide them."""
    return re.compile(rf"(?:^|[-_./])(?:{'|'.join(names)})(?:$|[-_./:@])")


# Each pattern is tried on the DaemonSet's name and on its image's. None is for agents that others
# need until the power goes; those come first, so that consul-cni is not taken for Consul.
WELL_KNOWN: tuple[tuple[str, int | None, re.Pattern[str]], ...] = (
    (
        "networking",
        None,
        _any_of(
            *("cni", "aws-node", "kube-proxy", "calico", "canal", "cilium", "flannel", "weave-net"),
            *("antrea", "kube-router", "kindnet", "multus", "ip-masq-agent", "kube-vip", "metallb"),
            *("konnectivity-agent", "kube-ovn", "ovnkube"),
        ),
    ),
    ("DNS", None, _any_of("dns", "coredns", "nodelocaldns", "dnsmasq")),
    (
        "storage",
        None,
        _any_of("csi", "csi[a-z]*plugin", "longhorn", "openebs", "portworx", "rook", "juicefs"),
    ),
    ("the service mesh", None, _any_of("istio", "ztunnel", "linkerd2?", "kuma")),
    (
        "credentials",
        None,
        _any_of("kube2iam", "kiam", "pod-identity", "spire", "aws-iam-authenticator", "vault"),
    ),
    (
        "devices and termination",
        None,
        _any_of("device-plugin", "nvidia-driver", "spot-handler", "node-termination-handler"),
    ),
    (
        "a log or metric shipper",
        LAST,
        _any_of(
            *("fluent-?bit", "fluentd", "vector", "promtail", "alloy", "grafana-agent", "filebeat"),
            *("metricbeat", "elastic-agent", "datadog", "newrelic", "splunk", "sumologic"),
            *("otel", "opentelemetry", "adot", "cloudwatch-agent", "node-exporter", "telegraf"),
        ),
    ),
    ("Consul", FIRST, _any_of("consul")),
)


@dataclass(frozen=True, slots=True)
class Ruling:
    reason: str
    # Tiers stop from the lowest. None keeps the agent running.
    tier: tuple[int, int] | None = None


def rule_on(agent: Pod, policy: Policy, cause: str) -> Ruling:
    """The first rule that applies. `cause` is the value of our taint."""
    known_as, usual = _well_known(agent)
    order = _asked_order(agent)
    if order is None and usual is None:
        tier = (MIDDLE, agent.priority)
    else:
        tier = (order if order is not None else usual or MIDDLE, 0)
    wish = agent.wishes.get("agent", "stop" if order is not None else None)
    keep, stop = policy.agent_keep_selector, policy.agent_stop_selector
    rules = (
        (wish in _KEEP, "it asks to be kept", None),
        (wish in _STOP, "it asks to be stopped", tier),
        (keep and keep.matches(agent.labels), "the keep selector matches it", None),
        (stop and stop.matches(agent.labels), "the stop selector matches it", tier),
        (not policy.stop_agents, "stopping agents is turned off", None),
        (known_as and usual is None, f"others depend on it for {known_as}", None),
        (known_as, f"it is {known_as}", tier),
        (agent.critical, "it is system-critical", None),
        (agent.tolerates(value=cause), "it tolerates our taint", None),
    )
    return next(
        (Ruling(reason, result) for applies, reason, result in rules if applies),
        Ruling("agents stop by default", tier),
    )


def _well_known(agent: Pod) -> tuple[str, int | None]:
    # The name goes before the images: an injected mesh sidecar says nothing of its pod. Of the
    # images, only the first is the agent's own, but a CSI registrar anywhere marks a driver.
    images = [re.split("[:@]", image.rpartition("/")[2])[0] for image in agent.images]
    names = [agent.owner.name if agent.owner else agent.name, *images[:1]]
    names[:0] = [image for image in images if "csi-node-driver-registrar" in image]
    for name in names:
        for known_as, order, pattern in WELL_KNOWN:
            if pattern.search(name):
                return known_as, order
    return "", None


def _asked_order(agent: Pod) -> int | None:
    asked = agent.wishes.get("agent-order", "")
    if re.fullmatch(r"[-+]?[0-9]{1,9}", asked):
        return int(asked)
    return {"first": 0, "last": 100}.get(asked)
