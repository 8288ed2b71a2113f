"""What real Consul makes of a machine that loses power, with spot-handler and without."""

import json
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import pytest

from handler.lab import messages
from handler.lab.network import GATEWAY
from handler.lab.processes import run
from handler.lab.programs import find_program
from handler.lab.waiting import eventually, together

pytestmark = pytest.mark.machine

IMAGE = "lab.invalid/consul:1"
AGENT = ["agent", "-hcl=disable_update_check=true"]
STATUSES = {1: "alive", 2: "leaving", 3: "left", 4: "failed"}


@dataclass
class Consul:
    url: str
    image: Path

    async def status(self, name):
        try:
            async with aiohttp.request("GET", f"{self.url}/v1/agent/members") as response:
                members = json.loads(await response.text())
        except aiohttp.ClientError:
            return None
        return {m["Name"]: STATUSES[m["Status"]] for m in members}.get(name)

    async def sees(self, name, status):
        async def seen():
            return await self.status(name) == status

        await eventually(seen, f"Consul to see {name} as {status}")


@pytest.fixture
async def consul(machines):
    """A server beside the machines, and an image for their agents."""
    program = await find_program("consul")
    server = ["-server", "-bootstrap", "-node=server", f"-bind={GATEWAY}", f"-client={GATEWAY}"]
    machines.network.spawn(
        [program, *AGENT, *server, f"-data-dir={machines.directory / 'consul'}"],
        machines.directory / "consul.log",
    )
    address = await machines.network.reach(GATEWAY, 8500)
    return Consul(f"http://{address}", machines.write_image(IMAGE, program))


def client(name="$(NODE)"):
    """As Consul's chart runs it: named for the node, with no preStop hook that leaves."""
    flags = [f"-node={name}", "-bind=$(ADDRESS)", f"-retry-join={GATEWAY}", "-retry-interval=1s"]
    fields = {"NODE": "spec.nodeName", "ADDRESS": "status.podIP"}
    return {
        "image": IMAGE,
        "command": ["consul", *AGENT, *flags, "-data-dir=/tmp/consul"],
        "env": [
            {"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in fields.items()
        ],
    }


async def run_agents(cluster, name, *, pool, **options):
    await cluster.run_daemon_set(
        name,
        labels={"app": "consul"},
        container=client(),
        spec={"nodeSelector": {"pool": pool}},
        **options,
    )


async def test_agents_have_left_when_the_hook_lets_go_but_fail_after_a_plain_drain(
    cluster, machines, consul
):
    await cluster.install_fence()
    pools = {"ordinary": "ordinary", "tolerant": "tolerant", "control": "ordinary"}
    ordinary, tolerant, control = await together(
        *(machines.add(n, images=[consul.image], labels={"pool": p}) for n, p in pools.items())
    )
    await together(
        run_agents(cluster, "consul-client", pool="ordinary"),
        run_agents(cluster, "consul-everywhere", pool="tolerant", tolerate_all=True),
        *(cluster.run_pod(f"app-{m.node.name}", node=m.node) for m in machines.started),
        cluster.start_daemon(),
    )
    for machine in machines.started:
        await consul.sees(machine.node.name, "alive")

    async def scale_in(machine):
        action = await (await cluster.begin_hook(machine.node)).wait()
        if machine is tolerant:
            # Unfenced, the agent's successor would have joined before one that starts only now.
            await cluster.run_pod("latecomer", node=machine.node, container=client("latecomer"))
            await consul.sees("latecomer", "alive")
            assert await consul.status(machine.node.name) == "left"
        await machine.cut_power()
        assert (action.how, action.result) == ("completed", "CONTINUE")

    await together(scale_in(ordinary), scale_in(tolerant))
    await run(
        await find_program("kubectl"),
        f"--kubeconfig={cluster.control_plane.kubeconfig}",
        f"--cache-dir={machines.directory / 'kubectl'}",
        *("drain", control.node.name, "--ignore-daemonsets", "--force"),
    )
    await control.cut_power()

    # The control went last, so Consul has had time enough to miss the other two as well.
    await consul.sees(control.node.name, "failed")
    for machine, agents in ((ordinary, "consul-client"), (tolerant, "consul-everywhere")):
        assert await consul.status(machine.node.name) == "left"
        assert (await cluster.verdict(machine.node))["outcome"] == "clean"
        (agent,) = cluster.pods(agents, node=machine.node)  # it had no successor
        (app,) = cluster.pods(f"app-{machine.node.name}")
        assert app.deleted < agent.deleted


async def test_a_member_that_had_no_time_to_leave_is_forced_to_once_its_instance_is_down(
    cluster, machines, consul
):
    instance_id = await cluster.cloud.run_instance()
    machine = await machines.add(
        instance_id=instance_id, images=[consul.image], labels={"pool": "all"}
    )
    await run_agents(cluster, "consul-client", pool="all")
    daemon = await cluster.start_daemon(consul_address=consul.url, dead_kubelet_wait=1)
    await consul.sees(machine.node.name, "alive")
    await machine.cut_power()
    await consul.sees(machine.node.name, "failed")

    await cluster.send(messages.spot_warning(instance_id, seconds_left=0))

    await daemon.verdict(machine.node)
    looks = await daemon.metric("spot_handler_api_requests_total", api="ec2")

    async def has_asked_ec2_twice_more():
        return await daemon.metric("spot_handler_api_requests_total", api="ec2") >= looks + 2

    await eventually(has_asked_ec2_twice_more)
    # While the instance runs, Consul is not even asked.
    assert await daemon.metric("spot_handler_api_requests_total", api="consul") == 0
    assert await consul.status(machine.node.name) == "failed"

    await cluster.cloud.terminate_instance(instance_id)

    await consul.sees(machine.node.name, "left")
    await eventually(lambda: daemon.metric("spot_handler_consul_force_leaves_total"))
