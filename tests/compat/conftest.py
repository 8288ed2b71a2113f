from contextlib import AsyncExitStack

import pytest

from tests.compat.peer import Peer


@pytest.fixture
async def peer(cluster):
    async with AsyncExitStack() as stack:
        yield await Peer.start(cluster, stack)
