"""Rebalance recommendations, maintenance and instances that come back."""

import time

from handler.core.marks import EXCLUDED
from handler.core.node import TAINT
from handler.lab import messages
from handler.lab.waiting import eventually, together
from tests.daemon.marks import seen, until, until_marked, until_refused, until_unmarked

THEIRS = {"key": "dedicated", "effect": "PreferNoSchedule"}


async def test_a_recommendation_acts_by_label_overrides_nothing_and_is_undone(cluster):
    drained, tainted, ignored, blocked = await together(
        cluster.add_node(),
        cluster.add_node(labels={"spot-handler/rebalance": "taint"}),
        cluster.add_node(labels={"spot-handler/rebalance": "ignore"}),
        cluster.add_node(spec={"taints": [THEIRS]}),
    )
    nodes = drained, tainted, ignored, blocked
    gone, *stay = await together(*(cluster.run_pod(node.name, node=node) for node in nodes))
    await cluster.add_budget(blocked.name, min_available=1)
    await cluster.run_daemon_set("consul")
    daemon = await cluster.start_daemon(
        rebalance_expiry=15, rebalance_max_percent=100, rebalance_interval=0
    )
    notices = [messages.rebalance_recommendation(node.instance_id) for node in nodes]

    await cluster.send(*notices)
    for node in (drained, tainted, blocked):
        assert not (await until_marked(cluster, node)).unschedulable
    await until_refused(cluster, stay[-1])
    await eventually(lambda: daemon.metric("spot_handler_pods_blocked"), "the gauge to rise")
    await cluster.api.patch("Node", blocked.name, {"spec": {"unschedulable": True}})

    assert (await cluster.verdict(drained))["outcome"] == "clean"
    verdict = await cluster.verdict(blocked)
    assert (verdict["cause"], verdict["outcome"]) == ("rebalance", "cancelled")
    after = await until_unmarked(cluster, blocked)
    assert (after.unschedulable, after.taints, EXCLUDED in after.labels) == (True, (THEIRS,), False)
    await until_unmarked(cluster, tainted)
    await eventually(lambda: len(cluster.pods("consul", node=drained)) == 2, "the agent to return")
    assert gone.how == "exited"
    assert [pod.deleted for pod in stay] == [None] * 3
    assert cluster.pods("consul", node=blocked)[0].deleted is None
    assert (await seen(cluster, ignored)).record.empty

    await cluster.send(notices[0])
    await daemon.logs("notice dropped", instance=drained.instance_id, reason="stale")
    assert not (await seen(cluster, drained)).has_taint(TAINT)


async def test_many_recommendations_mark_a_bounded_share_and_a_warning_needs_no_turn(cluster):
    nodes = await cluster.add_nodes(10)
    daemon = await cluster.start_daemon(rebalance_max_percent=20, rebalance_interval=0)

    await cluster.send(*(messages.rebalance_recommendation(n.instance_id) for n in nodes[:5]))
    await eventually(lambda: len(daemon.logged("verdict")) >= 2, "two drains")
    await cluster.send(*(messages.rebalance_recommendation(n.instance_id) for n in nodes[5:]))
    await eventually(lambda: len(daemon.logged("notice")) == 10, "all to be recorded")
    await cluster.send(messages.spot_warning(nodes[-1].instance_id))
    await cluster.verdict(nodes[-1])

    assert sorted(line["cause"] for line in daemon.logged("draining")) == [
        "rebalance",
        "rebalance",
        "spot",
    ]


async def test_maintenance_waits_for_its_lead_across_a_restart_and_is_undone(cluster):
    rebooted, cancelled, distant = nodes = await cluster.add_nodes(3)
    first, _, far = await together(*(cluster.run_pod(node.name, node=node) for node in nodes))
    code = "AWS_EC2_INSTANCE_REBOOT_MAINTENANCE_SCHEDULED"
    settings = {"maintenance_leads": f"{code}=10m"}
    daemon = await cluster.start_daemon(**settings)
    due = int(time.time()) + 8
    both = rebooted.instance_id, cancelled.instance_id

    await cluster.send(
        messages.scheduled_change(*both, starts_in=608, code=code),
        messages.scheduled_change(distant.instance_id, starts_in=14 * 86400),
    )
    await eventually(cluster.queue.is_empty, "the notices to be recorded")
    await daemon.stop()
    await cluster.start_daemon(**settings)

    for node in (rebooted, cancelled):
        await until(cluster, node, lambda found: found.record.verdict, "to have a verdict")
    assert first.signalled >= due
    await cluster.reboot(rebooted)
    await cluster.send(
        messages.scheduled_change(cancelled.instance_id, starts_in=600, code=code, status="closed")
    )
    for node in (rebooted, cancelled):
        assert not (await until_unmarked(cluster, node)).unschedulable
    assert far.deleted is None
    assert len((await seen(cluster, distant)).record.notices) == 1


async def test_an_instance_that_comes_back_loses_our_marks(cluster):
    started = await cluster.add_node()
    resumed = await cluster.add_node(instance_id=await cluster.cloud.run_instance())
    daemon = await cluster.start_daemon()
    warning = messages.spot_warning(started.instance_id, action="stop")
    await cluster.send(warning, messages.spot_warning(resumed.instance_id, action="hibernate"))
    for node in (started, resumed):
        await until(cluster, node, lambda found: found.record.verdict, "to have a verdict")

    await cluster.send(messages.state_change(started.instance_id, "running", at=time.time() + 2))
    # No event comes for the other. Its notice is made old, as if minutes had passed.
    text = (await cluster.read_node(resumed))["metadata"]["annotations"]["spot-handler/termination"]
    issued = messages.timestamp((await seen(cluster, resumed)).record.notices["spot"].issued)
    aged = {"spot-handler/termination": text.replace(issued, messages.timestamp(time.time() - 600))}
    await cluster.api.patch("Node", resumed.name, {"metadata": {"annotations": aged}})

    for node in (started, resumed):
        assert not (await until_unmarked(cluster, node)).unschedulable
    await cluster.send(warning)
    await daemon.logs("notice dropped", instance=started.instance_id, reason="stale")
