import pytest

from tests.commands.operator import Operator


@pytest.fixture
async def operator(cluster):
    made = Operator(cluster)
    yield made
    await made.close()
