"""Whose settings a command uses, and which nodes it accepts."""

from handler.lab import objects


async def test_commands_use_the_installed_settings_under_variables_and_flags(cluster, operator):
    node = await cluster.add_node("ip-10-0-0-1.ec2.internal", labels={"pool": "spot"})
    other = await cluster.add_node("other")
    await cluster.add_virtual_node("virtual")
    await cluster.run_pod("batch", node=node, grace=600)
    data = {"SPOT_HANDLER_NODE_SELECTOR": "pool=spot"}
    await cluster.api.create({"kind": "ConfigMap", "metadata": {"name": "more"}, "data": data})
    await operator.install(
        {"Deployment"},
        # The file is the pod's alone, and must not be looked for here.
        settings={"margin": "20s", "consulAddress": "consul:8500", "consulCaFile": "/ca.crt"},
        extraEnvFrom=[{"configMapRef": {"name": "more"}}, {"secretRef": {"name": "hidden"}}],
    )

    async def plan(*words, **options):
        found = (await operator.run("plan", "--all", "-o", "json", *words, **options)).json
        (only,) = found["nodes"]
        return only["timeline"][0]["ends_by"], found["settings"]

    source = f"from Deployment {cluster.namespace}/spot-handler"
    assert await plan() == (100, f"{source}; not read: Secret hidden")
    variables = {"SPOT_HANDLER_MARGIN": "15", "SPOT_HANDLER_SURGE": "false"}
    ends_by, words = await plan("--margin", "5", env=variables)
    assert ends_by == 115
    assert "overridden by --margin, SPOT_HANDLER_SURGE" in words

    for words, complaint in (
        (("drain", "ip-10-0-0-1"), f"did you mean {node.name}?"),
        (("drain", other.name), "does not match the node selector 'pool=spot'"),
        (("plan", "virtual"), "is not an EC2 instance"),
        (("status", "--context", "elsewhere"), "elsewhere"),
    ):
        ran = await operator.run(*words)
        assert (ran.code, ran.out) == (1, "")
        assert complaint in ran.err


async def test_a_daemon_set_that_is_set_up_like_the_peer_is_understood(cluster, operator):
    """It has no Lease and no queue, and by the peer's habit it stops no agent."""
    node = await cluster.add_node()
    await cluster.run_daemon_set("consul")
    daemon_set = objects.daemon_set(
        "handler",
        labels={"app.kubernetes.io/name": "spot-handler"},
        container={
            "args": ["run", "--pod-termination-grace-period", "7"],
            "env": [{"name": "ENABLE_SPOT_INTERRUPTION_DRAINING", "value": "true"}],
        },
    )
    daemon_set["metadata"]["labels"] = {"app.kubernetes.io/name": "spot-handler"}
    await cluster.run(daemon_set, 1)
    await cluster.run_pod("web", node=node)

    ran = await operator.run("plan", node.name)
    assert ran.line("/web", "evict").split()[1] == "+7s"
    assert ran.line("/consul-", "keep")

    assert (await operator.run("drain", node.name)).code == 0
    assert (await operator.node(node)).unschedulable
    assert "has no queue" in (await operator.run("drill", node.name, "--yes")).err
