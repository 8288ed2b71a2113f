import pytest

from handler.lab.chaos.wiring import Wires


@pytest.fixture
async def wires(cluster):
    """Proxies to put between a daemon and the API server, SQS with EC2, and Auto Scaling."""
    async with Wires.start(cluster) as started:
        yield started


@pytest.fixture
async def ec2(cluster):
    """The first call to moto's EC2 takes seconds, in which it serves no queue."""
    await cluster.cloud.run_instance()
