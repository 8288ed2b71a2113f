from handler.core.times import read_time
from handler.lab import messages
from handler.lab.cluster import OUR_TAGS
from handler.lab.waiting import eventually
from tests.metadata.nodes import OURS, marks, writes


async def test_a_dry_run_on_a_queue_tells_the_plan_and_changes_nothing(cluster):
    warned, hooked, planned, new = await cluster.add_nodes(4)
    (web,) = await cluster.run_deployment("web", node=warned)
    slow = await cluster.run_pod("slow", node=warned, grace=600)
    await cluster.add_budget("web", min_available=1)
    await cluster.run_daemon_set("consul")
    await cluster.run_daemon_set("kube-proxy")
    nodeless = await cluster.cloud.run_instance(OUR_TAGS)
    daemon = await cluster.start_daemon(dry_run=True, launch_hooks=True, when_down="taint")

    warning = messages.spot_warning(warned.instance_id)
    await cluster.send(
        warning, warning, messages.scheduled_change(planned.instance_id, starts_in=900)
    )
    launch = cluster.autoscaling.put_hook("launch", launch=True)
    actions = [await cluster.begin_hook(nodeless), await cluster.begin_hook(new, launch)]
    # A late hook is normally checked with a heartbeat.
    late = cluster.autoscaling.begin(hooked.instance_id)
    late.begun -= 100
    await cluster.send(late.event())

    for node in (warned, hooked, planned):
        await daemon.logs("rehearsed", node=node.name)
    await eventually(lambda: len(daemon.logged("would complete the hook")) == 3)
    closed = messages.scheduled_change(planned.instance_id, starts_in=900, status="closed")
    await cluster.send(closed)
    await daemon.logs("would remove the marks", node=planned.name)
    await eventually(cluster.queue.is_empty, "its own queue to be consumed")
    assert await daemon.stop() == 0

    (mark,) = daemon.logged("would mark", node=warned.name)
    assert (mark["cordon"], mark["taints"]) == (True, [f"{OURS}=spot:NoSchedule"])
    told = {
        line["pod"].split("/")[1]: line for line in daemon.logged(node=warned.name) if "pod" in line
    }
    assert told[web.name]["blocked_by"] == [f"{cluster.namespace}/web"]
    # The margin, the agents' share and its own grace period come off the deadline.
    assert 40 < messages.deadline_of(warning) - read_time(told[web.name]["override_at"]) <= 61
    assert told[slow.name]["grace"] < 120
    (consul,), (proxy,) = (cluster.pods(name, node=warned) for name in ("consul", "kube-proxy"))
    assert (told[consul.name]["event"], told[consul.name]["wave"]) == ("would stop the agent", 2)
    assert told[proxy.name]["event"] == "would keep"

    assert writes(cluster) == []
    resources = {request["objectRef"]["resource"] for request in cluster.requests()}
    assert resources == {"nodes", "pods", "poddisruptionbudgets"}
    assert all(call.operation.startswith("Describe") for call in cluster.autoscaling.calls)
    assert [action.ended for action in (*actions, late)] == [None] * 3
    assert (await marks(cluster, warned), web.deleted) == (set(), None)
    assert not daemon.logged("hook completed")
