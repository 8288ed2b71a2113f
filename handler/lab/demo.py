"""The demo's story: one node is reclaimed and another is scaled in, under the real daemon."""

from rich.console import Console
from rich.text import Text

from handler.lab import messages
from handler.lab.cluster import Cluster
from handler.lab.control_plane import PROGRAMS
from handler.lab.daemon import Daemon
from handler.lab.errors import LabError
from handler.lab.kubelets import PodLife
from handler.lab.lab import Lab
from handler.lab.objects import NEVER, Node
from handler.lab.programs import find_program, kubernetes_version
from handler.lab.timeline import Timeline
from handler.lab.waiting import together

REPLICAS = 3
STAGE = """\
Kubernetes {version} and spot-handler are real. AWS and the kubelets are local stand-ins.

  nodes     spot-1, worker-2 and worker-3
  web       {replicas} replicas on spot-1, with a budget that lets 1 be down
  consul    an agent on every node, which must stop after the app
  aws-node  networking on every node, which must not stop"""


async def play(console: Console) -> None:
    for program in PROGRAMS:  # first, since a download shows progress of its own
        await find_program(program)
    with console.status("Starting Kubernetes and AWS on loopback") as status:
        # A wheel has no chart, so here alone the daemon runs as the administrator.
        async with Lab.start() as lab, Cluster.start(lab, None, "demo") as cluster:
            status.update("Starting the workloads and spot-handler")
            spot, worker, daemon = await _set_stage(cluster)
            console.print(Text(STAGE.format(version=kubernetes_version(), replicas=REPLICAS)))
            status.update("Draining")
            await _reclaim(cluster, console, daemon, spot)
            await _scale_in(cluster, console, daemon, worker)
            console.print(Text(f"\n{_summary(cluster)}", style="bold"))
            status.update("Stopping")


async def _set_stage(cluster: Cluster) -> tuple[Node, Node, Daemon]:
    spot, worker, _ = await together(*map(cluster.add_node, ("spot-1", "worker-2", "worker-3")))
    daemon = await cluster.start_daemon(wait=False)
    await together(
        cluster.run_deployment("web", REPLICAS, node=spot, start=1.5, shutdown=1),
        cluster.run_daemon_set("consul", shutdown=1, grace=10),
        cluster.run_daemon_set("aws-node", tolerate_all=True),
    )
    await cluster.add_budget("web", max_unavailable=1)
    await daemon.until(daemon.is_ready, "spot-handler to be ready")
    return spot, worker, daemon


async def _reclaim(cluster: Cluster, console: Console, daemon: Daemon, node: Node) -> None:
    console.print(Text(f"\nEC2 reclaims {node.name}", style="bold"))
    async with Timeline.follow(cluster, console) as timeline:
        timeline.note("AWS", "EventBridge delivers a spot warning: 120 s left")
        await cluster.cloud.publish(messages.spot_warning(node.instance_id))
        await daemon.verdict(node)
        timeline.note("AWS", "the machine goes (the demo skips the rest of the wait)")
        cluster.cut_power(node)


async def _scale_in(cluster: Cluster, console: Console, daemon: Daemon, node: Node) -> None:
    console.print(Text(f"\nAuto Scaling removes {node.name}", style="bold"))
    async with Timeline.follow(cluster, console) as timeline:
        timeline.note("AWS", "EventBridge delivers a lifecycle hook, which holds the machine")
        action = cluster.autoscaling.begin(node.instance_id)
        await cluster.cloud.publish(action.event())
        await daemon.verdict(node)
        await action.wait()
        timeline.note("AWS", "the machine goes")
        cluster.cut_power(node)


def _summary(cluster: Cluster) -> str:
    """Counted from the kubelets' history, not from what the daemon says of itself."""
    ended = [life for life in cluster.pods() if life.ended and life.workload != "aws-node"]
    if cut_off := [life.name for life in ended if life.how != "exited"]:
        raise LabError(f"these pods did not stop cleanly: {', '.join(cut_off)}")
    web = cluster.pods("web")
    fewest = min(
        sum(_serves_after(life, stop.signalled) for life in web) for stop in web if stop.signalled
    )
    return (
        f"All {len(ended)} app and Consul pods on the two nodes exited before the power went.\n"
        f"web never had fewer than {fewest} of its {REPLICAS} replicas ready."
    )


def _serves_after(life: PodLife, moment: float) -> bool:
    return (life.ready or NEVER) <= moment < (life.signalled or NEVER)
