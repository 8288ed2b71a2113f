import pytest

from handler.lab.errors import LabError


async def test_a_daemon_gets_the_labs_settings_and_none_of_the_callers(cluster, monkeypatch):
    monkeypatch.setenv("SPOT_HANDLER_NO_SUCH_SETTING", "1")
    monkeypatch.setenv("AWS_PROFILE", "no-such-profile")
    node, _spare = await cluster.add_nodes(2)
    (web,) = await cluster.run_deployment("web", node=node, shutdown=1)
    await cluster.run_daemon_set("agent")
    daemon = await cluster.start_daemon()

    action = await cluster.begin_hook(node)
    await action.wait()

    (agent,) = cluster.pods("agent", node=node)
    assert web.ended <= agent.signalled <= agent.ended <= action.ended
    assert (await cluster.verdict(node))["outcome"] == "clean"
    assert await daemon.metric("spot_handler_terminations_total", outcome="clean") == 1
    assert await daemon.stop() == 0


async def test_a_daemon_that_refuses_to_start_fails_the_test_with_its_own_words(cluster):
    with pytest.raises(LabError, match="SPOT_HANDLER_MARGINE is not a setting"):
        await cluster.start_daemon(margine=5)
