"""What happened to one instance, as the kubelets, Auto Scaling and the API server saw it."""

from dataclasses import dataclass, field

from handler.core.history import Termination
from handler.lab.kubelets import PodLife
from handler.lab.lifecycle import Action


@dataclass
class Story:
    """Times are seconds since the epoch. Nothing here comes from a daemon but the verdicts."""

    scenario: str
    name: str
    instance: str = ""
    # Whether its Node is to be drained and given a verdict.
    terminates: bool = False
    deadline: float | None = None
    # The pods that are to be told to stop, and the hooks that are to be completed.
    pods: list[PodLife] = field(default_factory=list)
    hooks: list[Action] = field(default_factory=list)
    node_deleted: float | None = None
    # For a pod under a budget, by uid: the time before which it must not be deleted.
    protected_until: dict[str, float] = field(default_factory=dict)
    foreign_pods: list[PodLife] = field(default_factory=list)
    foreign_hooks: list[Action] = field(default_factory=list)
    # Someone else's Nodes that were written to.
    foreign_writes: list[str] = field(default_factory=list)
    # Pods that were still out of their ReplicaSet at the end.
    strays: list[str] = field(default_factory=list)
    outcome: str | None = None
    # When the wait for it ended. What the clean-up then does is no part of it.
    closed: float = float("inf")
    # The rest of the verdict, as the Node's record has it.
    verdict_at: float | None = None
    findings: dict[str, list[str]] = field(default_factory=dict)
    # Every pod that was bound to its Node, for the verdict to account for.
    bound: list[PodLife] = field(default_factory=list)
    # For a pod under a budget, by uid: the time before which the budget had no room.
    refused_until: dict[str, float] = field(default_factory=dict)
    # For a pod with nowhere to go, by uid: the time until which it is to serve.
    held_until: dict[str, float] = field(default_factory=dict)
    # The placeholders that were still there at the end.
    placeholders: list[str] = field(default_factory=list)
    # Whether its impact is judged; its NodeTermination; and, by workload, what the kubelets saw.
    expects_history: bool = False
    history_name: str = ""
    history: Termination | None = None
    seconds_down: dict[str, float] = field(default_factory=dict)
    # The uids of the pods whose eviction a webhook refuses, and no budget.
    refused_by_webhook: list[str] = field(default_factory=list)
    # How long a delete of its pods takes, and the longest that the faults then left for one.
    delete_takes: float = 0
    longest_calm: float = float("inf")
    # A leader could not write its Node, and another went on. Set only if a report then falls short.
    notes_lost: bool = False
    # One of its evictions got no answer. Set likewise.
    unanswered: bool = False


@dataclass(frozen=True)
class Blow:
    """One fault that was injected."""

    kind: str
    detail: str
    began: float
    ended: float
    # It stopped the leader, or all of its requests to the API server.
    halts: bool = False
