import asyncio
import json
import os
from dataclasses import dataclass

import pytest
from aiohttp import web

from handler.lab.waiting import eventually


@dataclass
class Post:
    target: str
    headers: dict
    body: bytes
    at: float

    @property
    def json(self):
        return json.loads(self.body)


class Channel:
    """A webhook's receiver on loopback. It gives `answers` in turn, and then 200."""

    secret = "T000/B000/s3cr3t"

    def __init__(self):
        self.posts, self.answers, self.origin = [], [], ""
        self.answering = asyncio.Event()
        self.answering.set()

    @property
    def url(self):
        return f"{self.origin}/services/{self.secret}"

    @property
    def lines(self):
        return [line for post in self.posts for line in post.json["text"].split("\n")]

    async def receive(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        now = asyncio.get_running_loop().time()
        self.posts.append(Post(request.raw_path, headers, await request.read(), now))
        await self.answering.wait()
        return self.answers.pop(0) if self.answers else web.Response(text="ok")

    async def has(self, count):
        await eventually(lambda: len(self.posts) >= count, f"{count} posts")
        return self.posts


@pytest.fixture
async def channel(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    channel = Channel()
    runner = web.ServerRunner(web.Server(channel.receive), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    channel.origin = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield channel
    channel.answering.set()
    await runner.cleanup()
