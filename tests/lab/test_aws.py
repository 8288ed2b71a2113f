"""The lab's AWS, as the real SDK sees it."""

import asyncio
import json

import pytest
from botocore.exceptions import ClientError

from handler.lab import messages
from handler.lab.autoscaling import AutoScaling
from handler.lab.cloud import aws_client
from handler.lab.cluster import OUR_TAGS
from handler.lab.waiting import eventually

HOOK = {"AutoScalingGroupName": "workers", "LifecycleHookName": "spot-handler"}


@pytest.fixture
async def service():
    async with AutoScaling.start() as started:
        yield started


@pytest.fixture
async def client(service):
    async with aws_client("autoscaling", service.url) as started:
        yield started


async def state_of(client, instance_id):
    answer = await client.describe_auto_scaling_instances(InstanceIds=[instance_id, "i-unknown"])
    (instance,) = answer["AutoScalingInstances"]
    return instance["LifecycleState"]


@pytest.mark.parametrize("key", ["InstanceId", "LifecycleActionToken"])
async def test_an_action_is_completed_once_by_instance_or_token(service, client, key):
    action, other = service.begin("i-1"), service.begin("i-2")
    which = {**HOOK, key: action.instance_id if key == "InstanceId" else action.token}

    await client.record_lifecycle_action_heartbeat(**which)
    await client.complete_lifecycle_action(**which, LifecycleActionResult="CONTINUE")

    assert (action.how, action.result, len(action.heartbeats)) == ("completed", "CONTINUE", 1)
    assert service.active == [other]
    with pytest.raises(ClientError, match=r"\(ValidationError\).*No active Lifecycle Action found"):
        await client.record_lifecycle_action_heartbeat(**which)


async def test_heartbeats_hold_an_action_until_its_global_timeout(service):
    hook = service.put_hook(heartbeat_timeout=1, global_timeout=2)
    kept, neglected = service.begin("i-1", hook), service.begin("i-2", hook)

    async with asyncio.timeout(30):
        while not kept.ended:
            service.heartbeat(kept)
            await asyncio.sleep(0.05)

    assert kept.how == neglected.how == "timed out"
    assert kept.result == "ABANDON"
    assert neglected.begun + 0.99 <= neglected.ended < kept.ended


async def test_an_instance_waits_for_all_its_hooks_unless_one_is_abandoned(service, client):
    theirs = service.put_hook("theirs")
    for instance_id in ("i-1", "i-2"):
        service.begin(instance_id)
    waiting, skipped = service.begin("i-1", theirs), service.begin("i-2", theirs)

    for instance_id, result in (("i-1", "CONTINUE"), ("i-2", "ABANDON")):
        await client.complete_lifecycle_action(
            **HOOK, InstanceId=instance_id, LifecycleActionResult=result
        )

    assert (await state_of(client, "i-1"), waiting.how) == ("Terminating:Wait", None)
    assert (await state_of(client, "i-2"), skipped.how) == ("Terminating:Proceed", "skipped")


async def test_hooks_and_warm_pool_moves_are_described(service, client):
    hook = service.put_hook("a<b", launch=True, heartbeat_timeout=60)
    service.begin("i-1", hook, destination="WarmPool")

    answer = await client.describe_lifecycle_hooks(AutoScalingGroupName="workers")

    (described,) = answer["LifecycleHooks"]
    assert described["LifecycleHookName"] == "a<b"
    assert (described["HeartbeatTimeout"], described["GlobalTimeout"]) == (60, 6000)
    assert await state_of(client, "i-1") == "Warmed:Pending:Wait"
    service.delete_group()
    with pytest.raises(ClientError, match="not found"):
        await client.describe_lifecycle_hooks(AutoScalingGroupName="workers")


async def test_an_injected_fault_refuses_only_so_many_calls(service, client):
    action = service.begin("i-1")
    service.fail("Throttling", operation="RecordLifecycleActionHeartbeat", times=1)

    await state_of(client, "i-1")
    with pytest.raises(ClientError, match=r"\(Throttling\)"):
        await client.record_lifecycle_action_heartbeat(**HOOK, InstanceId="i-1")
    await client.record_lifecycle_action_heartbeat(**HOOK, InstanceId="i-1")

    assert len(action.heartbeats) == 1


async def test_eventbridge_feeds_every_queue_and_keeps_the_events_time(cluster):
    fifo = await cluster.add_queue(fifo=True, max_receives=None)
    warning = messages.spot_warning("i-1", seconds_left=25)

    await cluster.cloud.publish(warning)

    for queue in (cluster.queue, fifo):
        (body,) = map(json.loads, await queue.take())
        assert body["detail"] == warning["detail"]
        assert messages.deadline_of(body) == messages.deadline_of(warning)


async def test_a_message_that_nobody_deletes_becomes_a_dead_letter(cluster):
    queue = await cluster.add_queue(max_receives=1, visibility=0)
    await queue.send("not JSON")

    await queue.sqs.receive_message(QueueUrl=queue.url)
    await eventually(lambda: moved(queue))

    assert await queue.dead_letters.take() == ["not JSON"]


async def moved(queue):
    await queue.sqs.receive_message(QueueUrl=queue.url)
    return await queue.is_empty()


async def test_an_instance_has_its_tags_and_can_be_terminated(cluster):
    instance_id = await cluster.cloud.run_instance(OUR_TAGS)
    await cluster.cloud.terminate_instance(instance_id)

    ec2 = await cluster.cloud.client("ec2")
    answer = await ec2.describe_instances(InstanceIds=[instance_id])

    (instance,) = answer["Reservations"][0]["Instances"]
    assert {tag["Key"]: tag["Value"] for tag in instance["Tags"]} == OUR_TAGS
    assert instance["State"]["Name"] == "terminated"
