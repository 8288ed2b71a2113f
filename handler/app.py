"""Wires the daemon's parts together, owns their tasks, and stops them."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack

import structlog

from handler import __version__
from handler.aws.autoscaling import AutoScaling
from handler.aws.ec2 import Ec2
from handler.aws.errors import AwsError
from handler.aws.queue import MISSING_QUEUE, Queue
from handler.aws.service import Aws, connect_aws, region_of
from handler.hooks.heartbeats import Heartbeats
from handler.hooks.keeper import HookKeeper
from handler.intake.courier import Courier
from handler.intake.dispatch import Dispatch
from handler.intake.inbox import Inbox
from handler.intake.ownership import Ownership
from handler.intake.recorder import Recorder
from handler.intake.staleness import Staleness
from handler.kube.budgets import Budgets
from handler.kube.census import Census
from handler.kube.client import KubeClient, KubeError
from handler.kube.election import Election
from handler.kube.events import Events
from handler.kube.nodes import Nodes
from handler.kube.pods import PodFeed
from handler.settings import Settings
from handler.telemetry import health, metrics
from handler.telemetry.clock import Clock
from handler.termination.consul import ForceLeave
from handler.termination.controller import Controller
from handler.termination.departure import Departure
from handler.termination.evictor import Evictor
from handler.termination.fleet import measure_fleet
from handler.termination.optional import Job, optional_parts
from handler.termination.report import Observer, Reporter
from handler.termination.steps import StepFactory
from handler.termination.survivors import Survivors
from handler.termination.workshop import Storm, Workshop

log = structlog.get_logger()


class StartupError(Exception):
    """One line that names what is missing."""


class Daemon:
    def __init__(self, settings: Settings, kube: KubeClient, aws: Aws, clock: Clock) -> None:
        self.settings, self.kube, self.aws, self.clock = settings, kube, aws, clock
        self.policy = settings.policy
        self.ec2, self.autoscaling = Ec2(aws), AutoScaling(aws)
        self.nodes = Nodes(kube, self.policy, clock)
        self.recorder = Recorder(self.nodes, self.policy, clock)
        # A pod's name outlasts a restart, so a restarted leader need not wait for its own Lease.
        identity = settings.pod_name or f"{socket.gethostname()}-{os.getpid()}"
        self.election = Election(kube, settings.namespace, identity, self._doomed)
        # Run on every replica, and only while leading.
        self.jobs: list[Job] = [self.nodes.watch.run, lambda: measure_fleet(self.nodes, clock)]
        self.leader_jobs: list[Job] = []
        self.observers: list[Observer] = []
        self.steps: list[StepFactory] = []
        self.live: dict[str, Callable[[], object]] = {}
        self.ready: dict[str, Callable[[], object]] = {
            "nodes": lambda: self.nodes.watch.problem,
            "lease": lambda: self.election.problem,
        }
        self._wire_termination()
        self._wire_intake()

    def paused(self) -> bool:
        return self.settings.paused or self.election.paused

    def _doomed(self) -> bool:
        return self._departure.doomed()

    def _wire_termination(self) -> None:
        settings, kube, clock = self.settings, self.kube, self.clock
        pods, budgets = PodFeed(kube), Budgets(kube)
        evictor = Evictor(
            kube,
            budgets,
            clock,
            settings.eviction_concurrency,
            allowed=lambda: self.election.leading and not self.paused(),
        )
        self.events = Events(kube, clock, busy=lambda: evictor.busy or self.recorder.marking())
        self.observers.append(Reporter(self.events))
        self.shop = Workshop(
            self.policy,
            clock,
            self.nodes,
            pods,
            budgets,
            evictor,
            self.paused,
            self.observers,
            self.steps,
            Storm(self.recorder.marking),
            own_pod=settings.pod_name and f"{settings.namespace}/{settings.pod_name}",
        )
        controller = Controller(self.shop)
        self._departure: Departure = Departure(
            self.shop, kube, settings.node_name, busy=lambda: bool(controller.drains)
        )
        self.jobs += [pods.run, budgets.run, self.events.run, self._departure.run, self._contend]
        survivors = Survivors(self.nodes, self.ec2, self.autoscaling, clock)
        self.leader_jobs += [controller.lead, survivors.lead]
        if settings.consul_address:
            force_leave = ForceLeave(settings, self.nodes, self.ec2, clock)
            self.jobs.append(lambda: force_leave.run(lambda: self.election.leading))
        optional = optional_parts(settings, self.shop, kube, self.aws, self.ec2)
        self.steps += optional.steps
        self.jobs += optional.jobs
        self.leader_jobs += optional.leader_jobs
        metrics.PAUSED.set_function(self.paused)

    def _wire_intake(self) -> None:
        settings, policy, clock = self.settings, self.policy, self.clock
        queue = Queue(self.aws, settings.queue_url)
        heartbeats = Heartbeats(self.autoscaling, clock)
        courier = Courier(
            settings,
            policy,
            clock,
            self.nodes,
            Census(self.kube, self.nodes),
            Ownership(settings, self.ec2),
            Staleness(self.ec2, self.autoscaling),
            self.recorder,
            heartbeats,
            fifo=queue.fifo,
        )
        dispatch = Dispatch(queue, courier, policy, shared=settings.queue_shared)
        inbox = Inbox(queue, dispatch.handle, clock)
        keeper = HookKeeper(
            self.nodes,
            heartbeats,
            self.autoscaling,
            self.ec2,
            policy,
            clock,
            responsible=lambda: self.election.responsible,
        )
        self.jobs += [inbox.run, keeper.run, lambda: self._check_start(inbox)]
        self.live["queue"] = inbox.stuck
        self.ready["queue"] = lambda: inbox.problem

    async def run(self, stop: asyncio.Event) -> None:
        """A job that fails stops them all. Each tidies up as it is cancelled, within its bound."""
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(job()) for job in self.jobs]
            await stop.wait()
            log.info("stopping")
            for task in running:
                task.cancel()

    async def _contend(self) -> None:
        async def lead() -> None:
            async with asyncio.TaskGroup() as tasks:
                for job in self.leader_jobs:
                    tasks.create_task(job())

        await self.nodes.watch.synced.wait()
        await self.election.run(lead)

    async def _check_start(self, inbox: Inbox) -> None:
        """Stops a daemon that is set up wrongly. One that meets an outage waits, unready."""
        while health.problems(self.ready):
            await asyncio.sleep(0.05)
            for problem in (self.nodes.watch.problem, self.election.problem):
                if problem and problem.status in {401, 403, 404}:
                    raise StartupError(
                        f"the API server refuses this replica: {problem}. "
                        "Give it the chart's RBAC, in a namespace that exists"
                    )
            error = None if inbox.ever_polled else inbox.problem
            if error and (error.kind == "denied" or error.code == MISSING_QUEUE):
                known = self.nodes.watch.synced.is_set() or self.nodes.watch.failures
                # Drains that are under way need neither the queue nor credentials.
                if known and not any(n.record.notices and not n.record.verdict for n in self.nodes):
                    raise StartupError(str(error))
        log.info("ready", nodes=sum(map(self.nodes.is_ours, self.nodes)))


async def serve(settings: Settings, extend: Callable[[Daemon], None] = lambda _: None) -> None:
    """Runs the daemon until SIGTERM or SIGINT. `extend` may add to it before it starts."""
    stop, clock = asyncio.Event(), Clock()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        try:
            aws = await stack.enter_async_context(connect_aws(region_of(settings.queue_url), clock))
            kube = await stack.enter_async_context(KubeClient.connect())
            daemon = Daemon(settings, kube, aws, clock)
            extend(daemon)
            routes = health.routes(daemon.live, daemon.ready)
            await stack.enter_async_context(
                health.serving(settings.http_host, settings.http_port, routes)
            )
        except (AwsError, KubeError, health.ListenError) as error:
            raise StartupError(str(error)) from error
        log.info("starting", version=__version__, queue=settings.queue_url, server=kube.server)
        try:
            await daemon.run(stop)
        except ExceptionGroup as group:
            refusals = [error for error in group.exceptions if isinstance(error, StartupError)]
            raise refusals[0] if refusals else group from None
