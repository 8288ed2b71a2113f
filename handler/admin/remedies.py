"""What to change, so that the next termination costs less than this one."""

from dataclasses import dataclass

from handler.core.history import Impact, Termination, WorkloadImpact, severity
from handler.core.verdict import Finding

_SPREAD = "Run two or more replicas on different nodes, under a PodDisruptionBudget"
_FOR_KINDS = {
    "Deployment": f"{_SPREAD}. If one is all that it needs and two may overlap, annotate its pods "
    'with spot-handler/surge: "true", so that a replacement pod starts first.',
    "StatefulSet": f"{_SPREAD}, or keep it on on-demand nodes: a StatefulSet's pod starts again "
    "only once it has ended.",
}
_FOR_LOSSES = {
    "pod": "Nothing starts a pod with no controller again. Run it from a Deployment or a Job.",
    "job": "Give the Job restartPolicy: Never and a podFailurePolicy that ignores the condition "
    "DisruptionTarget, or a higher backoffLimit.",
    "work": "Save progress on SIGTERM. If it is short, annotate its pods with "
    'spot-handler/finish: "true", so that they run while time allows.',
}
_NO_LEAD = (
    "The notice left no time, as when an instance hibernates, is stopped by hand or its warning "
    "comes late. See SpotHandlerPodsKilledUnwarned in the runbook."
)
_FOR_FINDINGS: dict[str, str] = {
    Finding.UNCONFIRMED: "The kubelet did not answer, so the machine had probably failed. "
    "settings.whenDown frees such a node's pods and volumes sooner.",
    Finding.UNWARNED: "No SIGTERM came before the deadline. Check for lost work and held locks, "
    "then see SpotHandlerPodsKilledUnwarned in the runbook.",
    Finding.NO_CAPACITY: "No other node had room in time. Keep spare room, or have nodes added "
    "sooner: `spot-handler doctor` says who adds them.",
    Finding.OVERRIDDEN: "The eviction was still refused when the pod had to stop. Add a replica, "
    "loosen the PodDisruptionBudget, or make room so that replacement pods are Ready sooner.",
    Finding.EVICTION_FAILED: "The eviction was neither granted nor refused in time. Look for a "
    "slow admission webhook on pods/eviction, or an outage of the API server.",
    Finding.GRACE_CUT: "Its terminationGracePeriodSeconds did not fit. Exit sooner on SIGTERM, or "
    "move to on-demand nodes, where a lifecycle hook can wait.",
    Finding.STILL_RUNNING: "The pod was still terminating at the verdict. Look for a slow "
    "preStop hook or a stuck unmount.",
    Finding.NOT_SURGED: "No replacement pod was Ready in time, or none was allowed. Look at the "
    "Deployment's strategy, its quota and how long a pod takes to start.",
    Finding.RETURNED: "Scheduled onto the node again. Tolerate only the taints that are needed, "
    "not all of them.",
    Finding.AGENTS_NOT_STOPPED: "Shorten the agent's shutdown. If it should run to the end, "
    "annotate its pods with spot-handler/agent: keep.",
    Finding.AGENTS_RETURNED: "Add the agent's namespace to the chart's fence.namespaces.",
    Finding.BALANCERS_LEFT: "Shorten the deregistration delay, so that it fits in the notice.",
    Finding.VOLUMES_LEFT: "Still attached at the end, so its pod may start late. Look at the CSI "
    "driver's log.",
}


@dataclass(frozen=True, slots=True)
class Remedy:
    # Workloads, or what the verdict names.
    subjects: list[str]
    text: str


def remedies(termination: Termination) -> list[Remedy]:
    """Those for the workloads first."""
    subjects: dict[str, dict[str, None]] = {}
    for each in sorted(termination.workloads, key=lambda each: severity(each.impact)):
        for text in _for_workload(each):
            subjects.setdefault(text, {})[f"{each.kind} {each.workload.path}"] = None
    findings, deadline = termination.findings, termination.deadline
    unwarned = findings.get(Finding.UNWARNED, [])
    if unwarned and deadline is not None and deadline < termination.started + 1:
        # No pod could have done better.
        subjects[_NO_LEAD], findings = dict.fromkeys(unwarned), {}
    for finding, text in _FOR_FINDINGS.items():
        excused = unwarned if finding == Finding.STILL_RUNNING else []
        if named := [name for name in findings.get(finding, ()) if name not in excused]:
            subjects[text] = dict.fromkeys(named)
    return [Remedy(list(named), text) for text, named in subjects.items()]


def _for_workload(each: WorkloadImpact) -> list[str]:
    if each.lost:
        return [_FOR_LOSSES[each.lost]] if each.lost in _FOR_LOSSES else []
    texts = []
    if each.unrecovered:
        texts.append(
            "It had not recovered when it was last seen. See whether its pods start: "
            f"kubectl -n {each.namespace} get pods"
        )
    if each.impact == Impact.OUTAGE:
        texts.append(_FOR_KINDS.get(each.kind, f"{_SPREAD}, or keep it on on-demand nodes."))
        # Only its spec tells which of those can work, and history does not hold it.
        texts.append(f"For the fix that suits its spec: spot-handler audit -n {each.namespace}")
    return texts
