"""The evictor, in virtual time, against an API server that answers as each test says."""

import asyncio
import random
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from handler.core.eviction import Request, Status, Verb
from handler.core.plan import Entry, Latency, Role
from handler.core.pod import Budget
from handler.core.verdict import Reason, Wait
from handler.kube.client import KubeError
from handler.runtime.clock import Clock, monotonic
from handler.termination.context import Storm
from handler.termination.evictor import Evictor
from tests.core.builders import T0, pod
from tests.kube.store import running
from tests.virtual import in_virtual_time

REFUSAL = KubeError("Cannot evict pod as it would violate the pod's disruption budget", 429)


class Bench:
    def __init__(self, slots=4, budget=None, answer=lambda _: None, takes=0.1):
        self.budget, self.answer, self.takes = budget, answer, takes
        self.sent, self.at_once, self.most_at_once, self.allowed = [], 0, 0, True
        budgets = SimpleNamespace(of=lambda _: (self.budget,) if self.budget else ())
        self.clock = Clock(T0)
        self.evictor = Evictor(self, budgets, self.clock, slots, lambda: self.allowed)

    async def request(self, method, path, body, **_):
        if method == "PATCH":
            return {"metadata": {"resourceVersion": "2"}}
        name = path.split("/")[6]
        self.sent.append(SimpleNamespace(name=name, body=body, at=monotonic()))
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        await asyncio.sleep(self.takes(path, body) if callable(self.takes) else self.takes)
        self.at_once -= 1
        if error := self.answer(name):
            raise error
        return {}

    def send(
        self, name, verb=Verb.EVICT, deadline=T0 + 120, *, again=False, namespace="shop", **times
    ):
        entry = Entry(
            replace(pod(name, version=1), namespace=namespace), Role.WORKLOAD, (0,), (), **times
        )
        request = Request(entry, verb, instead_of=Wait(Reason.BUDGET) if again else None)
        return self.evictor.send(request, deadline, lambda: entry)


@in_virtual_time
async def test_deletes_go_first_then_last_tries_then_the_earliest_deadline():
    bench = Bench(slots=1)
    await asyncio.gather(
        bench.send("running"),
        bench.send("late", deadline=T0 + 900),
        bench.send("soon"),
        bench.send("last-try", Verb.LAST_TRY),
        bench.send("delete", Verb.DELETE),
    )
    assert [each.name for each in bench.sent] == ["running", "delete", "last-try", "soon", "late"]


@pytest.mark.parametrize(("room", "at_once"), [(None, 32), (100, 8), (2, 2), (0, 1)])
@in_virtual_time
async def test_no_more_are_sent_at_once_than_the_budget_has_room_for(room, at_once):
    bench = Bench(slots=32, budget=None if room is None else Budget("shop", "web", room=room))
    await asyncio.gather(*(bench.send(f"web-{n}") for n in range(50)))
    assert (len(bench.sent), bench.most_at_once) == (50, at_once)


@in_virtual_time
async def test_each_pod_is_really_asked_once_and_then_one_refusal_answers_for_all():
    bench = Bench(budget=Budget("shop", "web"), answer=lambda _: REFUSAL)
    for again, sent in ((False, 5), (True, 5)):
        answers = await asyncio.gather(*(bench.send(f"web-{n}", again=again) for n in range(5)))
        assert ({answer.status for answer in answers}, len(bench.sent)) == ({Status.REFUSED}, sent)
    bench.budget, bench.answer = Budget("shop", "web", version=2, room=1), lambda _: None
    assert (await bench.send("web-0", again=True)).status is Status.ACCEPTED


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (KubeError("not found", 404), Status.GONE),
        (KubeError("Precondition failed: UID in precondition: a", 409), Status.GONE),
        (KubeError('admission webhook "a" denied the request', 429), Status.DENIED),
        (KubeError("more than one PodDisruptionBudget", 500), Status.REFUSED),
        (KubeError("forbidden", 403), Status.FAILED),
        (KubeError("failed calling webhook", 500), Status.UNANSWERED),
        (KubeError("no answer"), Status.UNANSWERED),
    ],
)
@in_virtual_time
async def test_an_error_says_whether_the_request_may_have_had_an_effect(error, status):
    assert (await Bench(answer=lambda _: error).send("web")).status is status


@in_virtual_time
async def test_throttling_that_lasts_is_waited_out_but_not_by_a_delete():
    throttled = KubeError("too many requests", 429, retry_after=1)
    bench = Bench(slots=1, answer=lambda _: throttled)
    await asyncio.gather(
        *(
            bench.send(name, verb)
            for name, verb in zip(
                "abcd", [Verb.DELETE, Verb.DELETE, Verb.EVICT, Verb.EVICT], strict=True
            )
        )
    )
    gaps = [round(later.at - each.at, 1) for each, later in pairwise(bench.sent)]
    assert gaps == [0.1, 0.1, 1.1]


@pytest.mark.parametrize("verb", [Verb.EVICT, Verb.DELETE])
@in_virtual_time
async def test_400_pods_behind_a_hanging_webhook_hold_up_no_other_namespace(verb):
    bench, answered = Bench(96, takes=lambda path, _: 10 if "/hung/" in path else 0.3), []

    async def send(namespace, number, verb):
        answer = await bench.send(f"{number}", verb, namespace=namespace)
        answered.append((namespace, answer.status))

    hung = (send("hung", n, verb) for n in range(400))
    await asyncio.gather(*hung, *(send("shop", n, Verb.EVICT) for n in range(600)))
    assert answered == [("shop", Status.ACCEPTED)] * 600 + [("hung", Status.ACCEPTED)] * 400
    assert bench.evictor.seconds_per_eviction == pytest.approx(0.3 / 96, rel=0.01)


@pytest.mark.parametrize(
    ("hung_verb", "verb"),
    [(Verb.EVICT, Verb.EVICT), (Verb.DELETE, Verb.DELETE), (Verb.DELETE, Verb.LAST_TRY)],
)
@in_virtual_time
async def test_a_namespace_with_one_late_answer_does_not_queue_behind_hung_ones(hung_verb, verb):
    bench, answered = Bench(96, takes=lambda path, _: 10 if "/hung" in path else 0.05), []

    async def send(namespace, number, verb):
        answer = await bench.send(f"{number}", verb, namespace=namespace)
        answered.append((namespace, answer.status))

    hung = asyncio.gather(*(send(f"hung{n % 3}", n, hung_verb) for n in range(900)))
    await asyncio.sleep(6)
    bench.evictor.slow.mark("shop", verb)
    await asyncio.gather(*(send("shop", n, verb) for n in range(50)))
    assert answered.count(("shop", Status.ACCEPTED)) == 50
    # It has not waited for even one of them.
    assert len(answered) == 50
    await hung
    assert not bench.evictor.busy


@pytest.mark.parametrize(("takes", "accepted"), [(0.5, 2000), (10, 0)])
@in_virtual_time
async def test_one_late_answer_of_a_busy_server_turns_no_evictions_into_deletes(takes, accepted):
    bench = Bench(96, takes=lambda path, _: 4 if "/late/" in path else takes)
    others = asyncio.gather(*(bench.send(f"early-{n}") for n in range(600)))
    await bench.send("late")
    answers = await asyncio.gather(*(bench.send(f"{n}", Verb.LAST_TRY) for n in range(2000)))
    assert [answer.status for answer in answers].count(Status.ACCEPTED) == accepted
    await others


@in_virtual_time
async def test_a_last_try_after_a_slow_storm_leaves_time_for_the_delete():
    bench, limits = Bench(96), []
    for bench.takes in (0.5, 1.5, 4):
        await asyncio.gather(*(bench.send(f"{n}") for n in range(200)))

    async def request(*_, timeout, **__):
        limits.append(timeout)

    bench.request = request
    await bench.send("last", Verb.LAST_TRY)
    assert limits == [5]


@pytest.mark.parametrize(("takes", "waits"), [(0.5, 75), (10, 30)])
@in_virtual_time
async def test_other_work_waits_for_evictions_that_flow_but_not_for_those_that_hang(takes, waits):
    bench, began = Bench(takes=takes), monotonic()
    sends = asyncio.gather(*(bench.send(f"{n}") for n in range(600)))
    await asyncio.sleep(0.01)
    await Storm(backlog=600).passed(bench.evictor)
    assert monotonic() - began == pytest.approx(waits, abs=0.1)
    await sends


@pytest.mark.parametrize("verb", [Verb.EVICT, Verb.DELETE])
@in_virtual_time
async def test_requests_that_are_cancelled_give_their_slots_back(verb):
    bench = Bench(6, takes=10)
    sends = [asyncio.create_task(bench.send(f"{n}", verb, namespace=f"{n % 2}")) for n in range(90)]
    for each in random.sample(sends, len(sends)):
        await asyncio.sleep(random.choice([0, 1]))
        each.cancel()
    await asyncio.wait(sends)
    assert not bench.evictor.busy


@in_virtual_time
async def test_a_pod_that_goes_during_a_dry_run_hides_no_slow_webhook():
    gone, not_found = set(), KubeError("not found", 404)
    bench = Bench(96, takes=lambda path, _: 0.01 if path.split("/")[6] in gone else 10)
    bench.answer = lambda name: not_found if name in gone and name != "stopping" else None
    slow = bench.evictor.slow
    async with running(slow.rehearse()):
        slow.expect_delete(pod("stopping"))
        await asyncio.sleep(5)
        gone |= {"stopping", "gone"}
        slow.expect_delete(pod("waiting"))
        await asyncio.sleep(30)
        assert slow.delete_takes("shop") == pytest.approx(10, abs=0.01)
        slow.expect_delete(pod("gone"))
        await asyncio.sleep(1)
        assert bench.sent[-1].name == "gone"
        assert slow.delete_takes("shop") == pytest.approx(10, abs=0.01)


@pytest.mark.parametrize(("takes", "known"), [([10, 10], 10), ([10, 0.1, 0.1], 0), ([0.1], 0)])
@in_virtual_time
async def test_only_deletes_that_are_slow_twice_move_the_plan(takes, known):
    bench = Bench(96, takes=lambda *_: takes.pop(0))
    slow = bench.evictor.slow
    async with running(slow.rehearse()):
        for number in range(50):
            slow.expect_delete(pod(f"web-{number}"))
        await asyncio.sleep(15)
    assert not takes
    assert all(each.body["dryRun"] == ["All"] for each in bench.sent)
    latency = slow.latencies({"shop": 200, "other": 1000}).get("shop", Latency())
    assert latency == pytest.approx(Latency(deletes=3 * known, delete=known), abs=0.01)


@in_virtual_time
async def test_a_thousand_budgets_with_no_room_are_not_all_asked_again():
    bench = Bench(96, answer=lambda _: REFUSAL)
    bench.evictor._budgets.of = lambda pod: (Budget("shop", pod.name),)  # noqa: SLF001
    for again in (False, True, True):
        answers = await asyncio.gather(*(bench.send(f"{n}", again=again) for n in range(1000)))
        assert {answer.status for answer in answers} == {Status.REFUSED}
        await asyncio.sleep(15)
    assert 1000 < len(bench.sent) < 1010


@in_virtual_time
async def test_the_leadership_and_the_grace_period_are_read_at_the_pods_turn():
    bench = Bench(slots=1, takes=1, answer=lambda name: setattr(bench, "allowed", name == "a"))
    answers = await asyncio.gather(*(bench.send(name, stop_by=T0 + 30) for name in "abc"))
    assert [(answer.status, answer.grace) for answer in answers] == [
        (Status.ACCEPTED, None),
        (Status.ACCEPTED, 29),
        (Status.FAILED, None),
    ]
    assert [each.body["deleteOptions"].get("gracePeriodSeconds") for each in bench.sent] == [
        None,
        29,
    ]


@in_virtual_time
async def test_it_measures_the_rate_that_it_reaches():
    bench, began = Bench(slots=4, takes=0.4), monotonic()
    await asyncio.gather(*(bench.send(f"web-{n}") for n in range(100)))
    assert bench.evictor.seconds_per_eviction == pytest.approx(
        (monotonic() - began) / 100, rel=0.01
    )
