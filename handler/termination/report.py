"""Tells of a termination in the log, in Events and in metrics."""

import asyncio
from collections.abc import Iterable, Mapping

import structlog
from prometheus_client import Gauge

from handler.core.demand import Demand
from handler.core.drain import Report
from handler.core.eviction import Answer, Request, Verb
from handler.core.history import Impact
from handler.core.node import Node
from handler.core.notice import BY_HAND
from handler.core.plan import Role
from handler.core.times import write_time
from handler.core.verdict import UNLISTED, Finding, Outcome
from handler.telemetry import metrics
from handler.termination.context import DrainContext
from handler.termination.steps import Observer

log = structlog.get_logger()

_Named = Mapping[Finding, Iterable[str]]
_AGENT_RESULTS = {
    Finding.AGENTS_KEPT: "kept",
    Finding.AGENTS_RETURNED: "returned",
    Finding.AGENTS_NOT_STOPPED: "not_stopped",
}
_BAD = {*metrics.BAD_ENDINGS, Finding.AGENTS_NOT_STOPPED, Finding.AGENTS_RETURNED}


def because(demand: Demand) -> str:
    deadline = f", deadline {write_time(int(demand.deadline))}" if demand.deadline else ""
    return f"cause {demand.cause}{deadline}"


class Reporter(Observer):
    def __init__(self, context: DrainContext) -> None:
        self._context, self._events = context, context.events
        self._latest: dict[Gauge, float] = {}
        self._namespaces = metrics.BoundedLabels(300)

    def started(self, node: Node, demand: Demand) -> None:
        log.info("draining", **_naming(node, demand))
        self._events.emit(node, "TerminationStarted", f"Draining the node: {because(demand)}")

    def signalled(self, node: Node, demand: Demand, request: Request, answer: Answer) -> None:
        entry, overridden = request.entry, request.overrides
        message = f"Node {node.name} is going: {because(demand)}"
        if answer.grace is not None:
            message += f"; grace period shortened from {entry.pod.grace} s to {answer.grace} s"
        if request.verb is Verb.DELETE and not overridden:
            message += "; deleted, since its eviction did not go through"
        if overridden:
            message += f"; deleted, since its eviction was not granted: {request.instead_of}"
            log.warning(
                "budget overridden",
                node=node.name,
                pod=entry.pod.path,
                budgets=[budget.path for budget in answer.budgets],
            )
        else:
            log.debug("evicted", node=node.name, pod=entry.pod.path, grace=answer.grace)
        reason = "AgentStopped" if entry.role is Role.AGENT else "NodeTerminating"
        self._events.emit(
            entry.pod, "BudgetOverridden" if overridden else reason, message, warning=overridden
        )

    def concluded(self, report: Report) -> None:
        node, demand, outcome = report.node, report.demand, report.outcome
        good = outcome in {Outcome.CLEAN, Outcome.CANCELLED}
        took = max(0, report.at - (node.record.started or report.at))
        spare = None if demand.deadline is None else round(demand.deadline - report.at, 1)
        (log.info if good else log.warning)(
            "verdict",
            impact=report.impact or None,
            **_naming(node, demand),
            outcome=outcome.value,
            summary=report.summary,
            seconds=round(took, 1),
            seconds_to_spare=spare,
            workloads_stopped=len(report.workloads),
            agents_stopped=list(report.agents),
            notices=[notice.slot for notice in demand.notices],
            instance_type=node.instance_type,
            zone=node.zone,
            waits={path: str(wait) for path, wait in report.waits.items()},
            **{kind.value: list(names) for kind, names in report.findings.items()},
        )
        reason = "TerminationCancelled" if outcome is Outcome.CANCELLED else "TerminationVerdict"
        lead = f"{report.impact}; the drain: " * report.impact.startswith(Impact.OUTAGE)
        message = f"{lead}{report.summary} ({because(demand)})"
        self._events.emit(node, reason, message, warning=bool(lead) or not good)
        metrics.TERMINATIONS.labels(demand.cause, outcome).inc()
        self._note_verdict(outcome, report.findings, report.at)
        # Those keep only the first few names of each kind.
        self._note_namespaces(outcome, report.fresh, report.at)
        for step, seconds in {**report.steps, "total": took}.items():
            metrics.STEP_DURATION.labels(step).observe(seconds)
        if spare is not None and outcome is not Outcome.CANCELLED and demand.cause not in BY_HAND:
            metrics.TIME_TO_SPARE.observe(max(0, spare))
        self._count_pods(report)

    def undone(self, node: Node) -> None:
        log.info("marks removed", node=node.name, instance=node.instance)
        self._events.emit(node, "TerminationUndone", "No notice is due any more: marks removed")

    def _count_pods(self, report: Report) -> None:
        agents = {*report.agents, *report.fresh.get(Finding.AGENTS_NOT_STOPPED, ())}
        counted = set(agents)
        # Each pod counts once, under its worst ending.
        for ending in ("unwarned", "unconfirmed", "still_running", "overridden", "grace_cut"):
            for path in report.fresh.get(Finding(ending), set()) - counted:
                counted.add(path)
                metrics.PODS.labels(ending).inc()
                metrics.BAD_PODS.labels(ending, *self._namespaces(path.partition("/")[0])).inc()
        metrics.PODS.labels("clean").inc(sum(path not in counted for path in report.workloads))
        metrics.AGENTS.labels("stopped").inc(len(report.agents))
        for finding, result in _AGENT_RESULTS.items():
            metrics.AGENTS.labels(result).inc(len(report.fresh.get(finding, ())))

    async def measure_fleet(self) -> None:
        """Keeps up the gauges that every replica reads from the Nodes."""
        nodes, clock = self._context.nodes, self._context.clock

        def changed(_: Node | None, node: Node | None) -> None:
            verdict = node.record.verdict if node else None
            # A forged time in the future would keep an alert firing.
            if node and verdict and verdict.at < clock.now() + 5 and nodes.is_ours(node):
                self._note_verdict(verdict.outcome, node.record.findings, verdict.at)

        metrics.NODES.set_function(lambda: sum(map(nodes.is_ours, nodes)))
        metrics.UNREADABLE_RECORDS.set_function(lambda: sum(bool(n.record_problem) for n in nodes))
        with nodes.listening(changed):
            await asyncio.Future()

    def _note_verdict(self, outcome: Outcome, findings: _Named, at: float) -> None:
        self._advance(metrics.LAST_VERDICT.labels(outcome), at)
        for finding in findings:
            self._advance(metrics.LAST_FINDING.labels(finding), at)
        self._note_namespaces(outcome, findings, at)

    def _note_namespaces(self, outcome: Outcome, findings: _Named, at: float) -> None:
        for finding in (each for each in findings if each in _BAD):
            for path in findings[finding]:
                namespace = "" if path == UNLISTED else path.partition("/")[0]
                labels = outcome, finding, *self._namespaces(namespace)
                self._advance(metrics.LAST_BAD_ENDING.labels(*labels), at)

    def _advance(self, gauge: Gauge, at: float) -> None:
        self._latest[gauge] = max(at, self._latest.get(gauge, 0))
        gauge.set(self._latest[gauge])


def _naming(node: Node, demand: Demand) -> dict[str, str | None]:
    return {
        "node": node.name,
        "instance": node.instance,
        "cause": demand.cause.value,
        "deadline": None if demand.deadline is None else write_time(demand.deadline),
    }
