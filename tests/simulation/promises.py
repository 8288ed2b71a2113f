"""Holds a termination against the model's own history. Each check yields what it finds broken."""

from handler.core.evidence import REMOVALS
from handler.core.notice import Cause
from handler.core.verdict import MOST_NAMES, Finding, Outcome
from tests.core.builders import T0
from tests.simulation.scenario import NEVER

MARGIN = 10
# The API server keeps whole seconds, and the watch lags.
ROUNDING = 1.5


def _named(report, finding, life):
    names = report.findings.get(finding, ())
    return life.pod.path in names


def _may_be_named(report, finding, life):
    return _named(report, finding, life) or len(report.findings.get(finding, ())) >= MOST_NAMES


def _notice_at(world, time):
    """The notice with the first deadline among those issued by then."""
    issued = (n for n in world.scenario.notices if n.deadline and n.issued <= time)
    return min(issued, key=lambda notice: notice.deadline, default=None)


def _workloads_end(world, notice):
    """The earliest that the documented margin and agents' share allow."""
    share = sum(each.template.grace for each in world.scenario.pods if each.template.of_daemon_set)
    share = min(share, (notice.deadline - notice.issued) / 3)
    return notice.deadline - MARGIN - (min(share, 20) if notice.cause is Cause.SPOT else share)


def _kubelet_silent_for(world, time):
    return time - (world.scenario.kubelet_dies + 40)


def _may_have_returned(world, life):
    """Whether it replaces a pod that we stopped, or that no leader can know we did not."""
    earlier = [each for each in world.lives.values() if each.workload is life.workload]
    asked = [times for each in earlier for times in each.requests if times[0] < life.born + 1]
    moments = [life.born, *(each.told for each in earlier if each.told <= life.born)]
    in_flight = any(sent - 1 < at < answered + 1 for sent, answered in asked for at in moments)
    deleting = any(each.delete_decided < NEVER for each in earlier if each.told <= life.born)
    return life.returned or in_flight or deleting or bool(asked and world.scenario.leaderless)


def every_pod_is_told_in_time(world, report):
    scenario = world.scenario
    calm = scenario.calm_at < NEVER and scenario.kubelet_dies == NEVER
    for life in world.lives.values():
        notice = _notice_at(world, life.told) if life.told < NEVER else None
        cut = life.how in {"eviction", "delete"} and life.granted < life.pod.grace
        if cut and not (
            notice and life.told + life.granted >= _workloads_end(world, notice) - ROUNDING
        ):
            yield f"{life.pod.name} lost more of its grace period than the deadline took"
        excused = life.pod.protects_budget or life.born > scenario.calm_at
        excused = excused or (life.born > T0 and _may_have_returned(world, life))
        untold = min(life.told, life.ended) > world.power_cut and life.born < report.at - ROUNDING
        if calm and untold and not excused and world.power_cut - scenario.notices[-1].issued > 0:
            yield f"{life.pod.name} was not told before the power went"


def agents_stop_last_and_stay_stopped(world, report):
    lives = list(world.lives.values())
    for agent in (life for life in lives if life.agent and life.how in {"eviction", "delete"}):
        notice = _notice_at(world, agent.told)
        if not notice and world.scenario.notices[0].cause is Cause.REBALANCE:
            yield f"{agent.pod.name} was stopped for a recommendation"
        pressed = notice and agent.told >= _workloads_end(world, notice) - ROUNDING
        if pressed or _kubelet_silent_for(world, agent.told) > 25:
            continue
        for life in lives:
            runs = life.born < agent.told - 20 and life.ended > agent.told
            stuck = life.told + life.granted + 59 < agent.told
            back = notice and life.born > T0 and _may_have_returned(world, life)
            if runs and not (life.agent or stuck or back):
                yield f"{agent.pod.name} was stopped while {life.pod.name} ran"
    for life in lives:
        back = life.agent and life.returned and life.ended == NEVER and not life.unnoted
        # At a deadline, the verdict cannot wait for the watch to show it.
        seen = life.born < world.power_cut - ROUNDING
        if back and seen and report.outcome is Outcome.CLEAN:
            yield f"{life.pod.name} came back, and the verdict is clean"


def budgets_are_kept_while_there_is_time(world, report):
    for life in (life for life in world.lives.values() if life.how == "delete"):
        # A slow delete can land after a notice that nobody knew of when it was sent.
        sent = max(at for at, _ in life.requests if at <= life.told)
        notice = _notice_at(world, sent)
        if life.pod.protects_budget or not notice:
            yield f"{life.pod.name} was deleted, which nothing allows"
            continue
        # The watch takes a moment to show a notice.
        known = {notice, _notice_at(world, sent - ROUNDING) or notice}
        due = min(_delete_due(world, life, each) for each in known)
        waited_out = life.agent and life.told >= world.scenario.notices[0].issued + 300
        dead = _kubelet_silent_for(world, life.told) >= (
            295 if life.broke_budget and not life.agent else 25
        )
        if life.told < due - ROUNDING and not (waited_out or dead):
            yield f"{life.pod.name} was deleted {due - life.told:.1f} s before it had to be"


def _delete_due(world, life, notice):
    needs = min(life.pod.grace, (notice.deadline - notice.issued) / 2)
    needs = min(needs, 60) if notice.cause is Cause.SPOT else needs
    return _workloads_end(world, notice) - (0 if life.agent else max(needs, 1))


def pods_serve_until_they_have_room(world, report):
    scenario, first = world.scenario, world.scenario.notices[0]
    for life in world.lives.values() if scenario.keep_serving else ():
        if life.agent or not life.pod.owner or life.how not in {"eviction", "delete"}:
            continue
        notice, grace = _notice_at(world, life.told), life.pod.grace
        head_start = 15 * (life.workload.room is not None)
        latest = _workloads_end(world, notice) - grace - head_start - 1 if notice else NEVER
        limit = first.issued + 600 if first.cause is Cause.DRAIN else NEVER
        early = min(life.room_at, latest, limit) - life.told
        if early > ROUNDING and _kubelet_silent_for(world, life.told) < 0:
            yield f"{life.pod.name} was stopped {early:.1f} s before it had to be, with no room"
        plain = life.workload.room is None and not (life.pod.critical or life.pod.tolerations)
        if scenario.faultless and plain and notice and latest > notice.issued + ROUNDING:
            if life.granted < grace:
                yield f"{life.pod.name} lost some of its grace period to its wait"
            if not life.pod.completes and life.told > life.room_at + ROUNDING > first.issued:
                yield f"{life.pod.name} waited on, although its placeholder was bound"
            if (
                life.workload.boot
                and not life.pod.completes
                and life.asked_for_room > first.issued + 1
            ):
                yield f"{life.pod.name} waited, and nothing asked for a node"


def the_verdict_is_true(world, report):
    deadline = world.scenario.deadline
    for life in world.lives.values():
        if life.born < report.at - ROUNDING:
            yield from _all_is_said(life, report, deadline)
        yield from _all_that_is_said_happened(life, report, deadline)
        # A leader that dies before it knows the budgets leaves the worse finding in the record.
        in_doubt = any(start >= life.delete_decided for start, _ in world.scenario.leaderless)
        unguarded = life.workload.room is None and life.first_refused == NEVER
        if _named(report, Finding.OVERRIDDEN, life) and unguarded and not in_doubt:
            yield f"{life.pod.name} is named as overridden, but nothing guarded it"


def _all_is_said(life, report, deadline):
    # Nobody can know of a pod that went unseen, after a request that the record could not tell of.
    knowable = life.end_seen or not life.unnoted
    name, ours = life.pod.name, life.how in {"eviction", "delete"}
    broke = life.broke_budget and life.told < report.at - ROUNDING
    if broke and knowable and not _may_be_named(report, Finding.OVERRIDDEN, life):
        yield f"{name} broke its budget, and is not named"
    deleted = life.how == "delete" and life.told < report.at - ROUNDING
    if deleted and knowable and not any(_may_be_named(report, kind, life) for kind in REMOVALS):
        yield f"{name} was deleted with no eviction, and is not named"
    cut = ours and life.killed and life.granted < life.pod.grace and life.ended < report.at
    if cut and knowable and not _may_be_named(report, Finding.GRACE_CUT, life):
        yield f"{name} was killed by a shortened grace period, and is not named"
    if life.ended > report.at and not any(_may_be_named(report, kind, life) for kind in Finding):
        yield f"{name} still runs, and is not named"
    if deadline < NEVER and life.ended > report.at and not life.agent:
        if report.outcome not in {Outcome.PODS_REMAINING, Outcome.KUBELET_UNREACHABLE}:
            yield f"{name} still runs, and the outcome is {report.outcome}"
        late = life.told > min(deadline, report.at) + ROUNDING
        if late and not _may_be_named(report, Finding.UNWARNED, life):
            yield f"{name} was not told in time, and is not named"


def _all_that_is_said_happened(life, report, deadline):
    name, unseen = life.pod.name, life.ended < NEVER and not life.end_seen
    # Only an eviction leaves a trace on the pod that tells it from our delete.
    gone = min(life.told, life.ended)
    may_be_ours = max(life.delete_decided, gone) < NEVER and (unseen or life.how != "eviction")
    named = any(_named(report, kind, life) for kind in REMOVALS)
    if named and not (life.how == "delete" or may_be_ours):
        yield f"{name} is named as deleted, but was not"
    spared = life.granted >= life.pod.grace or life.ended < life.told + life.granted - ROUNDING
    # Nothing tells a later leader that it ended in time, if the record never said so.
    unrecorded = life.ended < NEVER and not life.end_recorded
    if _named(report, Finding.GRACE_CUT, life) and spared and not unrecorded:
        yield f"{name} is named as cut short, but was not"
    if _named(report, Finding.UNWARNED, life) and gone < min(deadline, report.at) - ROUNDING:
        yield f"{name} is named as untold, but was told"
    if _named(report, Finding.STILL_RUNNING, life) and life.ended < report.at - ROUNDING:
        yield f"{name} is named as still running, but had ended"
    back = (Finding.RETURNED, Finding.AGENTS_RETURNED)
    if life.born < report.node.record.started and any(_named(report, k, life) for k in back):
        yield f"{name} is named as having come back, but was there all along"


PROMISES = (
    every_pod_is_told_in_time,
    agents_stop_last_and_stay_stopped,
    budgets_are_kept_while_there_is_time,
    the_verdict_is_true,
    pods_serve_until_they_have_room,
)
