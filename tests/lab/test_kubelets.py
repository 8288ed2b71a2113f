"""The stand-in kubelets, and the real controllers around them."""

import pytest

from handler.kube.client import KubeError
from handler.lab import objects
from handler.lab.objects import NEVER
from handler.lab.waiting import eventually


async def removed(*pods):
    await eventually(lambda: all(pod.removed for pod in pods), "pods to be removed")


async def test_a_deleted_pod_exits_in_its_own_time_or_is_killed_at_its_grace(cluster):
    node = await cluster.add_node()
    polite = await cluster.run_pod("polite", node=node, shutdown=0.3)
    stubborn = await cluster.run_pod("stubborn", node=node, shutdown=NEVER, grace=1)

    await cluster.api.delete("Pod")
    await removed(polite, stubborn)

    assert (polite.how, polite.grace) == ("exited", 30)
    assert (stubborn.how, stubborn.grace) == ("killed", 1)
    assert polite.bound <= polite.ready <= polite.signalled <= polite.ended - 0.29
    assert stubborn.signalled + 0.99 <= stubborn.ended <= stubborn.removed


async def test_the_first_delete_fixes_the_grace_period(cluster):
    pod = await cluster.run_pod("slow", node=await cluster.add_node(), shutdown=2)

    await cluster.api.delete("Pod", "slow", grace=20)
    await cluster.api.delete("Pod", "slow", grace=1)
    await removed(pod)

    assert (pod.how, pod.grace) == ("exited", 20)


async def test_a_pod_with_a_finalizer_ends_but_stays(cluster):
    node = await cluster.add_node()
    pod = await cluster.run_pod("held", node=node, finalizers=["example.com/hold"])

    await cluster.api.delete("Pod", "held")
    await eventually(lambda: pod.pod["status"]["phase"] == "Succeeded")

    assert pod.how == "exited"
    assert await cluster.api.exists("Pod", "held")


async def test_controllers_place_and_replace_pods_and_budgets_refuse(cluster):
    first, second = await cluster.add_nodes(2)
    web = await cluster.run_deployment("web", 4, node=second)
    agents = await cluster.run_daemon_set("agent")
    (database,) = await cluster.run_stateful_set("db")
    await cluster.run_job("once", run=0)
    await cluster.api.create(objects.pod("unready", node=first, start=NEVER))
    await cluster.add_budget("web", min_available=4)

    assert {pod.node for pod in web} == {second.name}
    assert {pod.node for pod in agents} == {first.name, second.name}
    with pytest.raises(KubeError) as refusal:
        await cluster.api.request(
            "POST",
            cluster.api.path("Pod", f"{web[0].name}/eviction"),
            body={"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": web[0].name}},
        )
    assert refusal.value.status == 429

    await cluster.api.delete("Pod", database.name)
    (successor,) = await eventually(lambda: cluster.pods("db")[1:])
    assert successor.name == database.name
    assert successor.uid != database.uid

    async def job_succeeded():
        return (await cluster.api.get("Job", "once"))["status"].get("succeeded")

    await eventually(job_succeeded)
    assert [pod.ready for pod in cluster.pods("unready")] == [None]


async def test_without_a_kubelet_nothing_is_signalled_or_confirmed(cluster):
    live, dead = await cluster.add_nodes(2)
    virtual = await cluster.add_virtual_node()
    orphan = await cluster.run_pod("orphan", node=dead)
    await cluster.api.create(objects.pod("pending", node=virtual))
    control = await cluster.run_pod("control", node=live, shutdown=0.5)
    await cluster.kill_kubelet(dead)

    await cluster.api.delete("Pod")
    await removed(control)

    (pending,) = cluster.pods("pending")
    assert (pending.ready, pending.removed) == (None, None)
    assert orphan.deleted
    assert (orphan.signalled, orphan.removed) == (None, None)
    assert (await cluster.read_node(dead))["status"]["conditions"][0]["status"] == "Unknown"


async def test_a_reboot_cuts_pods_off_and_starts_them_again(cluster):
    node = await cluster.add_node()
    survivor = await cluster.run_pod("survivor", node=node)
    leaving = await cluster.run_pod("leaving", node=node, shutdown=NEVER)
    await cluster.api.delete("Pod", "leaving")
    await eventually(lambda: leaving.signalled)
    before = (await cluster.read_node(node))["status"]["nodeInfo"]["bootID"]

    await cluster.reboot(node)
    await removed(leaving)

    assert survivor.how == leaving.how == "power cut"
    assert survivor.signalled is None
    await eventually(lambda: cluster.pods("survivor")[1].ready)
    assert (await cluster.read_node(node))["status"]["nodeInfo"]["bootID"] != before
