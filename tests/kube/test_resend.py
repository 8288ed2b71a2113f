"""Writes through slow admission and a tight priority level, in virtual time."""

import asyncio
from functools import partial

import pytest

from handler.kube.client import KubeError, Pool
from handler.kube.resend import LONGEST_WRITE, send_until_answered
from handler.kube.throttle import Throttle
from handler.runtime.clock import monotonic
from tests.virtual import in_virtual_time

DEAD = LONGEST_WRITE, KubeError("no answer")


class Server:
    """Each request in turn takes so long, and then lands or fails. The last is repeated."""

    def __init__(self, *fates, reachable=True):
        self.fates, self.reachable, self.sent, self.landed = fates, reachable, 0, []

    async def send(self):
        number, self.sent = self.sent, self.sent + 1
        takes, error = self.fates[min(number, len(self.fates) - 1)]
        await asyncio.sleep(takes)
        if error:
            raise error
        self.landed.append(number)

    async def check(self):
        if not self.reachable:
            raise KubeError("unreachable")


@pytest.mark.parametrize(
    ("fates", "landed"),
    [
        ([(0.1, None)], [0]),
        ([(10, None)], [0]),
        ([(34, None)], [0]),
        ([DEAD, (0.1, None)], [1]),
        ([DEAD, DEAD, (0.1, None)], [2]),
        # The first has taken the budget's room.
        ([(20, None), (0.1, KubeError("no room", 429))], [0]),
    ],
)
@in_virtual_time
async def test_a_write_lands_once_whether_admission_hangs_or_its_connection_is_dead(fates, landed):
    server = Server(*fates)
    await send_until_answered(server.send, 5, server.check)
    assert server.landed == landed


@pytest.mark.parametrize(("reachable", "most_sent"), [(True, 8), (False, 1)])
@in_virtual_time
async def test_a_write_is_given_up_at_once_if_the_server_answers_nothing(reachable, most_sent):
    server = Server(DEAD, reachable=reachable)
    with pytest.raises(KubeError, match="no answer" if reachable else "unreachable"):
        await send_until_answered(server.send, 5, server.check)
    assert server.sent == most_sent


@pytest.mark.parametrize(("fates", "landed"), [([DEAD, (6, None)], [2]), ([(30, None)], [0])])
@in_virtual_time
async def test_a_slow_list_lands_with_few_copies_even_if_its_connection_is_dead(fates, landed):
    server = Server(*fates)
    await send_until_answered(server.send, 4, server.check, backoff=2)
    assert server.landed == landed
    assert server.sent <= 4


class PriorityLevel:
    TAKES = 0.012

    def __init__(self, seats):
        self.seats, self.taken, self.served, self.rejected = seats, 0, [], 0

    async def send(self, name):
        await asyncio.sleep(0.0002)
        if self.taken >= self.seats:
            self.rejected += 1
            raise KubeError("too many requests", 429, retry_after=1)
        self.taken += 1
        await asyncio.sleep(self.TAKES)
        self.taken -= 1
        self.served.append(name)


@pytest.mark.parametrize("seats", [1, 3, 30])
@in_virtual_time
async def test_the_seats_of_a_tight_priority_level_are_kept_in_use(seats):
    level, throttle, pods = PriorityLevel(seats), Throttle(), list(range(600 * seats))
    began = monotonic()

    async def evict():
        while pods:
            await throttle.call(Pool.EVICTION, partial(level.send, pods.pop()))

    await asyncio.gather(*(evict() for _ in range(96)))
    could_have_served = (monotonic() - began) * seats / level.TAKES
    assert len(level.served) == 600 * seats >= 0.9 * could_have_served
    assert level.rejected < len(level.served) / 4


@in_virtual_time
async def test_the_lease_goes_ahead_of_the_evictions_that_wait_for_a_seat():
    level, throttle = PriorityLevel(1), Throttle()

    async def renew():
        await asyncio.sleep(0.1)
        before = len(level.served)
        await throttle.call(Pool.LEASE, partial(level.send, "lease"))
        assert level.served.index("lease") <= before + 1

    evictions = (throttle.call(Pool.EVICTION, partial(level.send, n)) for n in range(96))
    await asyncio.gather(renew(), *evictions)


@in_virtual_time
async def test_a_rejection_that_lasts_is_the_callers_to_wait_out():
    level = PriorityLevel(0)
    with pytest.raises(KubeError) as raised:
        await Throttle().call(Pool.EVICTION, partial(level.send, "web"))
    assert (raised.value.retry_after, level.rejected) == (1, 5)


@pytest.mark.parametrize(
    "words",
    ["limit reached on type Namespace for key shop", "storage is (re)initializing"],
)
@in_virtual_time
async def test_a_limit_on_one_kind_of_request_holds_no_eviction_back(words):
    level, throttle = PriorityLevel(96), Throttle()

    async def limited():
        raise KubeError(words, 429)

    with pytest.raises(KubeError):
        await throttle.call(Pool.EVENT, limited)
    began = monotonic()
    await asyncio.gather(*(throttle.call(Pool.EVICTION, partial(level.send, n)) for n in range(96)))
    assert monotonic() - began < 2 * level.TAKES
