import itertools
import time

import pytest

from handler.intake.consumer import VISIBILITY
from handler.lab import messages
from handler.lab.chaos.wiring import tampered
from handler.lab.cluster import OUR_TAGS
from handler.lab.proxy import Harm
from handler.lab.waiting import eventually, together
from tests.reliability.scenery import (
    answers,
    blocked_node,
    busy_node,
    completed_after,
    heartbeats,
    is_cordoned,
    refused,
    unblock,
    untouched,
)


@pytest.mark.essential
async def test_with_the_api_server_down_old_and_new_hooks_are_held_and_no_message_is_spent(cluster):
    cluster.queue = await cluster.add_queue(max_receives=2)
    cluster.autoscaling.put_hook(heartbeat_timeout=30)
    ours, theirs = OUR_TAGS, {"kubernetes.io/cluster/elsewhere": "owned"}
    unjoined, foreign = [await cluster.cloud.run_instance(tags) for tags in (ours, theirs)]
    (node, pod), (next_node, next_pod), (warned, warned_pod) = await together(
        blocked_node(cluster), busy_node(cluster), busy_node(cluster)
    )
    daemon = await cluster.start_daemon()
    old = await cluster.begin_hook(node)
    await refused(cluster, node)

    cluster.control_plane.stop_api_server()
    assert "nodes" in await answers(daemon, "/readyz", 503)
    began = time.monotonic()
    new, no_node = await cluster.begin_hook(next_node), await cluster.begin_hook(unjoined)
    not_ours = await cluster.begin_hook(foreign, cluster.autoscaling.put_hook(group="theirs"))
    await cluster.send(messages.spot_warning(warned.instance_id))
    await together(*(heartbeats(action, 3) for action in (old, new, no_node)))
    # By then a message that was not kept hidden has used up its receives.
    await eventually(lambda: time.monotonic() > began + 2 * VISIBILITY + 2)
    assert (await daemon.get("/healthz"))[0] == 200
    assert await daemon.metric("spot_handler_leader") == 0
    assert no_node.ended is None

    await cluster.control_plane.start_api_server()
    await answers(daemon, "/readyz", 200)
    await unblock(cluster, pod)
    await together(
        completed_after(old, pod), completed_after(new, next_pod), completed_after(no_node)
    )
    await eventually(lambda: warned_pod.ended and cluster.queue.is_empty(), "the last notice")
    assert await cluster.queue.dead_letters.is_empty()
    assert untouched(not_ours)


async def test_a_throttling_api_server_is_outlasted_and_a_hook_is_held_only_to_its_limit(
    cluster, wires
):
    (node, pod), (late, late_pod) = await together(busy_node(cluster), busy_node(cluster))
    with wires.kube.fault(Harm.THROTTLE):
        # It has never seen a Node, and has no cluster name to ask EC2 about.
        daemon = await wires.start_daemon(wait=False, cluster_name=None, hook_hold=600)
        await daemon.logs("cannot watch")
        action = await cluster.begin_hook(node, cluster.autoscaling.put_hook(heartbeat_timeout=30))
        await heartbeats(action)
        # It might be a stranger's, so it was left alone for as long as that was safe.
        assert action.heartbeats[0] > action.begun + 15
        assert (await daemon.get("/readyz"))[0] == 503
    with wires.kube.fault(Harm.SLOW, seconds=0.5):
        await completed_after(action, pod)

    with wires.kube.fault(Harm.FAIL):
        overdue = cluster.autoscaling.begin(late.instance_id)
        await cluster.send(messages.lifecycle_event(overdue.event()["detail"], time.time() - 595))
        await completed_after(overdue)
    assert overdue.heartbeats
    assert late_pod.deleted is None
    await daemon.logs("hook out of time", instance=late.instance_id)


async def test_watches_recover_from_410_and_from_a_silent_stall(cluster, wires):
    (gone, _), (node, pod) = await together(blocked_node(cluster), blocked_node(cluster))
    daemon = await wires.start_daemon()
    orphaned, action = await cluster.begin_hook(gone), await cluster.begin_hook(node)
    await together(refused(cluster, gone), refused(cluster, node))

    # Only a new list can tell of this deletion.
    with wires.kube.fault(Harm.FORGET, "watch=true"):
        await cluster.api.delete("Node", gone.name)
        await completed_after(orphaned)
    await answers(daemon, "/readyz", 200)

    with wires.kube.fault(Harm.STALL, "watch=true"):
        # A Node that the index lacks is not taken for absent.
        unseen, _ = await busy_node(cluster, instance_id=await cluster.cloud.run_instance(OUR_TAGS))
        unseen_action = await cluster.begin_hook(unseen)
        await eventually(lambda: is_cordoned(cluster, unseen), "the unseen Node's cordon")
        await unblock(cluster, pod)
    await completed_after(action, pod)
    await completed_after(unseen_action, *cluster.pods(node=unseen))


async def test_a_list_of_pods_that_stalls_is_sent_again_within_the_last_effort(cluster, wires):
    node, pod = await busy_node(cluster)
    daemon = await wires.start_daemon()
    with wires.kube.fault(Harm.STALL, "spec.nodeName") as stall:
        await cluster.send(messages.spot_warning(node.instance_id, seconds_left=0))
        await eventually(lambda: stall.hits, "the list to stall")
    assert (await daemon.verdict(node))["outcome"] == "pods_remaining"
    assert pod.deleted


async def test_drains_go_on_while_aws_fails_and_its_calls_back_off(cluster, wires):
    node, pod = await blocked_node(cluster)
    daemon = await wires.start_daemon()
    action = await cluster.begin_hook(node)
    await refused(cluster, node)

    def tries(proxy, operation):
        return [s.at for s in proxy.seen if s.operation == operation and s.harm is Harm.THROTTLE]

    with wires.aws_fault(Harm.THROTTLE):
        with wires.cloud.fault(Harm.DROP):
            pass  # ends the long polls that are under way
        assert "queue" in await answers(daemon, "/readyz", 503)
        await unblock(cluster, pod)
        assert (await daemon.verdict(node))["outcome"] == "clean"
        await eventually(lambda: len(tries(wires.autoscaling, "CompleteLifecycleAction")) >= 5)
        assert (await daemon.get("/healthz"))[0] == 200
    times = tries(wires.autoscaling, "CompleteLifecycleAction")
    # Each wait is at least half of a ceiling that doubles from a quarter of a second.
    assert all(b - a >= 2**n / 8 for n, (a, b) in enumerate(itertools.pairwise(times[:5])))
    polls = tries(wires.cloud, "ReceiveMessage")
    assert len(polls) <= 10 + (polls[-1] - polls[0])
    assert await daemon.metric("spot_handler_api_errors_total", kind="throttled") >= 5
    await completed_after(action, pod)

    # A call that gets no answer is given up, and one whose answer is lost is harmless.
    node, pod = await busy_node(cluster)
    with wires.autoscaling.fault(Harm.STALL, "CompleteLifecycleAction") as stall:
        action = await cluster.begin_hook(node)
        await eventually(lambda: stall.hits, "a call to stall")
    with wires.autoscaling.fault(Harm.LOSE_ANSWER), wires.cloud.fault(Harm.LOSE_ANSWER, "Delete"):
        await completed_after(action, pod)
    await daemon.logs("hook already over", instance=node.instance_id)
    await answers(daemon, "/readyz", 200)


async def test_a_skewed_clock_moves_no_deadline(cluster, wires):
    (far, protected), (near, doomed) = await together(blocked_node(cluster), blocked_node(cluster))
    behind = await cluster.start_daemon(env=tampered(cluster, skew=-3600))
    warning = messages.spot_warning(near.instance_id, seconds_left=35)
    await cluster.send(warning, messages.reservation_warning(far.instance_id, seconds_left=1800))
    await eventually(lambda: doomed.deleted, "the budget to be overridden")
    assert doomed.deleted < messages.deadline_of(warning)
    await refused(cluster, far)
    await behind.stop()

    # This one takes up the drain before SQS has told it the time.
    with wires.aws_fault(Harm.DROP):
        ahead = await wires.start_daemon(tampered(cluster, skew=3600), wait=False)
        await ahead.logs("eviction refused", node=far.name)
    await answers(ahead, "/readyz", 200)
    assert protected.deleted is None
    assert not ahead.logged("verdict", node=far.name)
