"""The history's writer, in virtual time, against a store whose answers overtake each other."""

import asyncio
from types import SimpleNamespace

import pytest

from handler.features import history
from handler.features.history import Followed, History
from handler.kube.client import KubeError
from handler.kube.history import Stored
from handler.runtime.clock import Clock
from handler.termination.context import Storm
from tests.core.builders import T0
from tests.kube.store import running
from tests.virtual import in_virtual_time


class Store:
    def __init__(self):
        self.stored = {}

    async def write(self, status, version):
        await asyncio.sleep(status.takes)
        if (old := await self.read(status.object_name)) and old.version != version:
            raise KubeError("conflict", 409)
        self.stored[status.object_name] = Stored(f"{version}+", status)
        return f"{version}+"

    async def read(self, name):
        return self.stored.get(name)


def followed(name, takes):
    status = SimpleNamespace(object_name=name, takes=takes)
    return Followed(SimpleNamespace(status=status, report=lambda _: status))


@pytest.mark.parametrize("order", [1, -1])
@in_virtual_time
async def test_a_reopened_drains_report_is_not_overwritten_by_the_first(monkeypatch, order):
    store = Store()
    monkeypatch.setattr(history, "NodeTerminations", lambda *_: store)
    settings = SimpleNamespace(history=True, history_limit=10, namespace="")
    context = SimpleNamespace(settings=settings, kube=None, clock=Clock(T0), leading=lambda: True)
    context.storm, context.evictor = Storm(), SimpleNamespace(deferral=0)
    writer = History(context)
    first, other, reopened = followed("a", 2), followed("b", 1), followed("a", 1)
    for each in [first, other, reopened][::order]:
        writer.save(each)
    async with running(writer.write()):
        await asyncio.sleep(60)
    assert store.stored["a"].status is reopened.impact.status
    assert store.stored["b"].status is other.impact.status
