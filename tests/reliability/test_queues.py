import json
import time

import pytest

from handler.lab import messages
from handler.lab.cluster import OUR_TAGS
from handler.lab.proxy import Harm
from handler.lab.waiting import eventually, together
from tests.reliability.scenery import busy_node, completed_after, heartbeats, untouched

pytestmark = pytest.mark.usefixtures("ec2")
THEIRS = {"kubernetes.io/cluster/elsewhere": "owned"}


async def test_on_a_shared_queue_the_messages_of_others_are_handed_back(cluster):
    cluster.queue = await cluster.add_queue(max_receives=None)
    node, pod = await busy_node(cluster)
    stranger = await cluster.cloud.run_instance(THEIRS)
    backup = cluster.autoscaling.put_hook("backup")
    foreign = [
        cluster.autoscaling.begin(stranger),
        cluster.autoscaling.begin(node.instance_id, backup),
    ]
    theirs = [*(action.event() for action in foreign), messages.rebalance_recommendation(stranger)]
    of_no_use = messages.spot_warning(stranger, at=time.time() - 3600)
    daemon = await cluster.start_daemon(queue_shared=True, hook_names=["spot-handler"])

    await cluster.send(*theirs, of_no_use)
    await completed_after(await cluster.begin_hook(node), pod)
    await eventually(
        lambda: len(daemon.logged("hook left to its owner", instance=stranger)) > 1,
        "the message to come round again",
    )
    assert await daemon.stop() == 0

    left = []

    async def all_are_back():
        left.extend(await cluster.queue.take())
        return await cluster.queue.is_empty()

    await eventually(all_are_back, "their owner to get the messages")
    assert sorted(left) == sorted(map(json.dumps, theirs))
    assert all(map(untouched, foreign))


async def test_on_a_fifo_queue_nothing_that_waits_blocks_the_warnings_behind_it(cluster):
    cluster.queue = await cluster.add_queue(fifo=True, max_receives=None)
    (node, pod), (warned, warned_pod) = await together(busy_node(cluster), busy_node(cluster))
    booting = await cluster.cloud.run_instance(OUR_TAGS)
    daemon = await cluster.start_daemon(launch_hooks=True)

    await cluster.send(
        "not JSON", messages.spot_warning(await cluster.cloud.run_instance(OUR_TAGS))
    )
    launch = await cluster.begin_hook(booting, cluster.autoscaling.put_hook("up", launch=True))
    await daemon.logs("unreadable message", deleted=True)
    await eventually(lambda: launch.heartbeats, "the launch to be held")
    await completed_after(await cluster.begin_hook(node), pod)
    await cluster.send(messages.spot_warning(warned.instance_id))
    await eventually(lambda: warned_pod.ended, "the warning to get through")

    assert launch.ended is None
    await cluster.add_node(instance_id=booting)
    await completed_after(launch)


async def test_a_queue_and_a_role_as_kops_makes_them_lose_nothing(cluster, wires):
    """300 s of retention, no dead letters, and no right to change a message's visibility."""
    cluster.queue = await cluster.add_queue(max_receives=None, retention=300)
    node, pod = await busy_node(cluster)
    daemon = await wires.start_daemon()

    with wires.cloud.fault(Harm.DENY, "ChangeMessageVisibility|GetQueueAttributes"):
        with wires.kube.fault(Harm.DROP):
            await cluster.send("not JSON")
            action = await cluster.begin_hook(node)
            await heartbeats(action)
            assert (
                "sqs:ChangeMessageVisibility"
                in (await daemon.logs("cannot settle messages"))["error"]
            )
            # Their retention runs out.
            await cluster.queue.sqs.purge_queue(QueueUrl=cluster.queue.url)
        await completed_after(action, pod)

        async def none_held():
            return await daemon.metric("spot_handler_messages_held") == 0

        await eventually(none_held, "the messages to be forgotten")
