import pytest

from handler.lab import messages


@pytest.mark.essential
async def test_a_hook_marks_drains_stops_agents_and_completes_in_that_order(cluster):
    node, _spare = await cluster.add_nodes(2)
    (web,) = await cluster.run_deployment("web", node=node, shutdown=1)
    await cluster.run_daemon_set("agent")
    await cluster.start_daemon()

    action = await cluster.begin_hook(node)
    await action.wait()

    (agent,) = cluster.pods("agent", node=node)
    assert web.ended <= agent.signalled <= agent.ended <= action.ended
    assert (await cluster.verdict(node))["outcome"] == "clean"
