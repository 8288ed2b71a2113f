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

    async def status(self, machine):
        try:
            async with aiohttp.request("GET", f"{self.url}/v1/agent/members") as response:
                members = json.loads(await response.text())
        except aiohttp.ClientError:
            return None
        return {m["Name"]: STATUSES[m["Status"]] for m in members}.get(machine.node.name)

    async def sees(self, machine, status):
        async def seen():
            return await self.status(machine) == status

        await eventually(seen, f"Consul to see {machine.node.name} as {status}")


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


async def run_agents(cluster, name, *, pool, **options):
    """Client agents as Consul's chart ran them: named for the node, with no preStop hook."""
    flags = ["-node=$(NODE)", "-bind=$(ADDRESS)", f"-retry-join={GATEWAY}", "-retry-interval=1s"]
    fields = {"NODE": "spec.nodeName", "ADDRESS": "status.podIP"}
    container = {
        "image": IMAGE,
        "command": ["consul", *AGENT, *flags, "-data-dir=/tmp/consul"],
        "env": [
            {"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in fields.items()
        ],
    }
    await cluster.run_daemon_set(
        name,
        labels={"app": "consul"},
        container=container,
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
        await consul.sees(machine, "alive")

    async def scale_in(machine):
        action = await (await cluster.begin_hook(machine.node)).wait()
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
    await consul.sees(control, "failed")
    for machine, agents in ((ordinary, "consul-client"), (tolerant, "consul-everywhere")):
        assert await consul.status(machine) == "left"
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
    await consul.sees(machine, "alive")
    await machine.cut_power()
    await consul.sees(machine, "failed")

    await cluster.send(messages.spot_warning(instance_id, seconds_left=0))

    async def has_finished_a_look_at_consul():
        return await daemon.metric("spot_handler_api_requests_total", api="consul") >= 2

    await eventually(has_finished_a_look_at_consul)
    assert await consul.status(machine) == "failed"  # EC2 says that the instance still runs

    await cluster.cloud.terminate_instance(instance_id)

    await consul.sees(machine, "left")
    await eventually(lambda: daemon.metric("spot_handler_consul_force_leaves_total"))
