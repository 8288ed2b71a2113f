"""Builds the daemon's parts, and lists its root tasks."""

import asyncio
import os
import socket
from collections.abc import Sequence
from functools import partial

import structlog

from handler import features
from handler.app.dry_run import DryRun
from handler.app.sources import Source, StartupError, metadata_source, queue_source
from handler.aws.ec2 import Ec2
from handler.aws.service import Aws
from handler.core.policy import Policy
from handler.intake.recorder import Recorder
from handler.kube.budgets import Budgets
from handler.kube.client import KubeClient
from handler.kube.dry_run import DryRunNodes
from handler.kube.election import Election
from handler.kube.events import Events
from handler.kube.nodes import Nodes
from handler.kube.pods import PodFeed
from handler.runtime.clock import Clock
from handler.runtime.jobs import Job, run_jobs
from handler.runtime.lag import measure_lag
from handler.settings import Settings
from handler.telemetry import health, metrics
from handler.termination.context import DrainContext, Storm
from handler.termination.controller import Controller
from handler.termination.evictor import Evictor
from handler.termination.report import Reporter
from handler.termination.self_eviction import SelfEviction
from handler.termination.steps import Feature

log = structlog.get_logger()

# How many seconds an Event waits for the cordons of a storm.
_MARKING = 30.0


class Daemon:
    def __init__(
        self, settings: Settings, policy: Policy, kube: KubeClient, aws: Aws, clock: Clock
    ) -> None:
        # The one node that this daemon looks after, if it is not all.
        only = settings.node_name if settings.source == "metadata" else ""
        nodes = (DryRunNodes if settings.dry_run else Nodes)(
            kube, policy, clock, only, self._leading
        )
        ec2, budgets = Ec2(aws), Budgets(kube)
        recorder = Recorder(nodes, policy, clock, ec2, settings.required_tag)
        evictor = Evictor(kube, budgets, clock, settings.eviction_concurrency, self._may_evict)
        self.context = context = DrainContext(
            settings=settings,
            policy=policy,
            clock=clock,
            kube=kube,
            aws=aws,
            ec2=ec2,
            nodes=nodes,
            pods=PodFeed(kube, only),
            budgets=budgets,
            evictor=evictor,
            events=Events(kube, clock, lambda: evictor.deferral or recorder.marking() * _MARKING),
            storm=Storm(recorder.marking),
            leading=self._leading,
            paused=self._paused,
        )
        self._self_eviction = SelfEviction(context)
        # A pod's name outlasts a restart, so a restarted leader need not wait for its own Lease.
        identity = settings.pod_name or f"{socket.gethostname()}-{os.getpid()}"
        # Without an election, the daemon always leads.
        self._election = (
            None
            if only or settings.dry_run
            else Election(kube, settings.namespace, identity, self._self_eviction.doomed)
        )
        self.source: Source = (
            metadata_source(context, recorder)
            if settings.source == "metadata"
            else queue_source(context, recorder, self._election)
        )
        self._ready = {"nodes": lambda: nodes.watch.problem, **self.source.ready}
        if election := self._election:
            self._ready["lease"] = lambda: election.problem
        # What is served, by port and path.
        self.pages = {settings.http_port: health.routes(self.source.live, self._ready)}
        if not settings.dry_run:
            metrics.PAUSED.set_function(self._paused)
            metrics.LEADER.set_function(self._leading)

    def jobs(self, extras: Sequence[Feature]) -> list[Job]:
        """Every root task. They stop from the last to the first."""
        context, essential = self.context, partial(Job, essential=True)
        reporter = Reporter(context)
        installed = [Feature("report", observer=reporter, job=reporter.measure_fleet), *extras]
        if isinstance(context.nodes, DryRunNodes):
            draining = [essential("dry run", DryRun(context, context.nodes).run)]
        else:
            installed += features.install(context)
            leader = [
                Job("hand over unwritten records", context.nodes.hand_over_kept),
                *(Job(each.name, each.leader_job) for each in installed if each.leader_job),
                Job("delete rehearsals", context.evictor.slow.rehearse),
                essential("drains", Controller(context, installed).lead),
            ]
            draining = [essential("leader", partial(self._contend, leader))]
            draining += [Job("self-eviction", self._self_eviction.run)] if self._election else []
        return [
            Job("loop lag", measure_lag),
            essential("nodes", context.nodes.watch.run),
            Job("unwritten records", context.nodes.write_kept),
            essential("pods", context.pods.run),
            essential("budgets", context.budgets.run),
            Job("events", context.events.run),
            *(Job(each.name, each.job) for each in installed if each.job),
            *draining,
            *self.source.jobs,
            essential("start-up check", self._check_start),
        ]

    async def _contend(self, jobs: Sequence[Job]) -> None:
        await self.context.nodes.watch.synced.wait()
        await (self._election.run(partial(run_jobs, jobs)) if self._election else run_jobs(jobs))

    def _leading(self) -> bool:
        return self._election is None or self._election.leading

    def _paused(self) -> bool:
        return self.context.settings.paused or bool(self._election and self._election.paused)

    def _may_evict(self) -> bool:
        return self._leading() and not self._paused()

    async def _check_start(self) -> None:
        """Stops a daemon that is set up wrongly. One that meets an outage waits, unready."""
        nodes = self.context.nodes
        while health.problems(self._ready):
            await asyncio.sleep(0.05)
            for problem in (nodes.watch.problem, self._election and self._election.problem):
                if problem and problem.status in {401, 403, 404}:
                    raise StartupError(
                        f"the API server refuses this replica: {problem}. "
                        "Give it the chart's RBAC, in a namespace that exists"
                    )
            if reason := self.source.refusal():
                raise StartupError(reason)
        log.info("ready", nodes=sum(map(nodes.is_ours, nodes)))
