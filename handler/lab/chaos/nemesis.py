"""Keeps two replicas running, and does them harm."""

import asyncio
import random
import time
from collections.abc import Sequence
from contextlib import ExitStack

from handler.lab.admission import one_share
from handler.lab.chaos.history import Blow
from handler.lab.chaos.stage import SETTINGS
from handler.lab.chaos.wiring import Wires, tampered
from handler.lab.daemon import Daemon
from handler.lab.errors import LabError
from handler.lab.proxy import Harm
from handler.lab.waiting import together

_SKEWS = (0, 0, -240, 240)
_HARMS = (Harm.DROP, Harm.LOSE_ANSWER, Harm.STALL, Harm.SLOW, Harm.THROTTLE, Harm.FAIL)


class Nemesis:
    def __init__(self, wires: Sequence[Wires], seed: int, *, bugs: bool = False) -> None:
        self.blows: list[Blow] = []
        self._wires = wires
        self._random = random.Random(seed)
        self._bugs = bugs
        self._replicas: dict[int, Daemon] = {}

    async def start(self) -> None:
        # The first grants the rights that all share.
        await self._wires[0].cluster.daemon_token(SETTINGS["values"])
        await together(*map(self._start, range(len(self._wires))))

    async def run(self) -> None:
        """Each kind of harm is done independently, so that they overlap."""
        seeds = [self._random.random() for _ in range(3)]
        await together(
            self._harm_processes(random.Random(seeds[0])),
            self._harm_networks(random.Random(seeds[1])),
            self._tighten(random.Random(seeds[2])),
        )

    async def _start(self, slot: int) -> None:
        wires = self._wires[slot]
        env = tampered(wires.cluster, skew=self._random.choice(_SKEWS), bugs=self._bugs)
        self._replicas[slot] = await wires.start_daemon(env, **SETTINGS)

    def _leader(self) -> int:
        def since(slot: int) -> str:
            lines = self._replicas[slot].logged("leading")
            return str(lines[-1]["timestamp"]) if lines else ""

        return max(self._replicas, key=since)

    def check_alive(self) -> None:
        for daemon in self._replicas.values():
            if daemon.exit_code is not None:
                raise LabError(f"{daemon.name} exited by itself:\n{daemon.tail(60)}")

    async def _harm_processes(self, draw: random.Random) -> None:
        while True:
            await asyncio.sleep(draw.uniform(4, 20))
            self.check_alive()
            leads = draw.random() < 0.75
            slot = (self._leader() + (not leads)) % len(self._wires)
            daemon, began = self._replicas[slot], time.time()
            kind = draw.choice(["kill -9", "SIGTERM", "pause"])
            if kind == "pause":
                daemon.pause()
                try:
                    await asyncio.sleep(draw.uniform(2, 14))
                finally:
                    daemon.resume()
            else:
                del self._replicas[slot]
                if kind == "kill -9":
                    daemon.kill()
                elif status := await daemon.stop():
                    raise LabError(f"{daemon.name} stopped with {status}:\n{daemon.tail(60)}")
                await self._start(slot)
            self.blows.append(Blow(kind, daemon.name, began, time.time(), halts=leads))

    async def _harm_networks(self, draw: random.Random) -> None:
        while True:
            await asyncio.sleep(draw.uniform(2, 8))
            target = draw.choice(["kube", "kube", "cloud", "autoscaling"])
            harm = draw.choice([*_HARMS, Harm.FORGET] if target == "kube" else _HARMS)
            struck = draw.choice([self._wires, self._wires, [draw.choice(self._wires)]])
            share, began = draw.choice([0.3, 1]), time.time()
            total = target == "kube" and share == 1 and harm not in {Harm.SLOW, Harm.FORGET}
            halts = total and self._wires[self._leader()] in struck
            with ExitStack() as faults:
                for wires in struck:
                    faults.enter_context(getattr(wires, target).fault(harm, share=share))
                await asyncio.sleep(draw.uniform(1, 9))
            detail = f"{share:.0%} of the requests of {len(struck)}"
            self.blows.append(Blow(f"{target}: {harm}", detail, began, time.time(), halts))

    async def _tighten(self, draw: random.Random) -> None:
        while True:
            await asyncio.sleep(draw.uniform(10, 50))
            began = time.time()
            async with one_share(self._wires[0].cluster.api):
                await asyncio.sleep(draw.uniform(3, 12))
            self.blows.append(Blow("kube: one share", "of both", began, time.time()))
