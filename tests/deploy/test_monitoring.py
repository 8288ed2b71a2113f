"""Real Prometheus watches two real replicas through good drains, and then bad ones.

To draw the panels with that data, name a directory in SPOT_HANDLER_LAB_PICTURES.
"""

import math
import os
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest

from dashboards.source.__main__ import DASHBOARDS
from handler.lab import messages
from handler.lab.objects import NEVER
from handler.lab.waiting import eventually, together
from tests.deploy import picture
from tests.deploy.prometheus import STEP, Prometheus

POOLS = [("m5.large", "a")] * 3 + [("c6i.xlarge", "b"), ("c6i.xlarge", "a"), ("r6g.large", "c")]


async def add_fleet(cluster):
    nodes = [
        await cluster.add_node(
            zone=f"us-east-1{zone}", labels={"node.kubernetes.io/instance-type": kind}
        )
        for kind, zone in POOLS * 2
    ]
    await cluster.run_daemon_set("log-shipper")
    return nodes


async def drain_well(cluster, nodes):
    *reclaimed, scaled_in, at_risk = nodes
    await together(
        *(cluster.run_pod(f"web-{n}", node=node, shutdown=n) for n, node in enumerate(nodes))
    )
    cluster.autoscaling.fail("Throttling", operation="CompleteLifecycleAction", times=3)

    await cluster.send(*(messages.spot_warning(node.instance_id) for node in reclaimed))
    await cluster.send(messages.rebalance_recommendation(at_risk.instance_id))
    await cluster.send(messages.spot_warning("i-0123456789abcdef0"))  # another cluster's
    await (await cluster.begin_hook(scaled_in)).wait()
    return await together(*map(cluster.verdict, nodes))


async def drain_badly(cluster, nodes):
    guarded, stubborn, hibernated = nodes
    await cluster.add_namespace(shop := f"{cluster.namespace}-shop")
    await cluster.run_deployment("checkout", node=guarded, namespace=shop, grace=3)
    await cluster.add_budget("checkout", min_available=1, namespace=shop)
    await cluster.run_pod("stubborn", node=stubborn, shutdown=NEVER, grace=600)
    await cluster.run_pod("sleeper", node=hibernated)

    await cluster.send(
        messages.spot_warning(guarded.instance_id, seconds_left=35),
        messages.spot_warning(stubborn.instance_id, seconds_left=35),
        messages.spot_warning(hibernated.instance_id, action="hibernate"),
        "not a notice",
    )
    return await together(*map(cluster.verdict, nodes))


async def until_evaluated(prometheus, verdicts):
    """Waits until so many verdicts have been scraped, and every rule has run since."""

    async def scraped():
        return await prometheus.number("spot_handler_terminations_total") == verdicts

    await eventually(scraped, f"{verdicts} verdicts to be scraped")
    since = datetime.now(UTC)

    async def evaluated():
        rules = [
            rule for group in (await prometheus.get("rules"))["groups"] for rule in group["rules"]
        ]
        assert [rule for rule in rules if rule.get("lastError")] == []
        return all(datetime.fromisoformat(rule["lastEvaluation"]) > since for rule in rules)

    await eventually(evaluated, "every rule to be evaluated")


@pytest.mark.needs("prometheus")
async def test_every_panel_shows_the_run_and_only_failed_drains_alert(cluster, tmp_path):
    nodes = await add_fleet(cluster)
    daemons = await together(cluster.start_daemon(), cluster.start_daemon())
    async with Prometheus.start(tmp_path, daemons) as prometheus:
        start = int(time.time())
        good = await drain_well(cluster, nodes[:6])
        assert {verdict["outcome"] for verdict in good} == {"clean"}
        await until_evaluated(prometheus, len(good))
        assert await prometheus.firing() == []

        bad = await drain_badly(cluster, nodes[8:11])
        await until_evaluated(prometheus, len(good + bad))
        firing = await prometheus.firing()
        # The follower knows of the failure too, so the alert would outlive the leader.
        overridden = 'spot_handler_last_verdict_timestamp_seconds{outcome="budget_overridden"}'
        assert await prometheus.number(f"count({overridden} > 0)") == 2

        span = (start, start + math.ceil((time.time() - start) / STEP) * STEP)
        shown = {}
        for dashboard in DASHBOARDS.values():
            for panel in dashboard["panels"]:
                for target in panel.get("targets", []):
                    data = await prometheus.target(target, *span)
                    values = [value for points in data.values() for _, value in points]
                    assert values, panel["title"]
                    assert all(map(math.isfinite, values)), panel["title"]
                    shown.setdefault(panel["title"], {}).update(data)

    if directory := os.environ.get("SPOT_HANDLER_LAB_PICTURES"):
        for name, dashboard in DASHBOARDS.items():
            picture.draw(dashboard, shown, span, Path(directory, name).with_suffix(".png"))

    def counts(title):
        return {
            legend: sum(value for _, value in points) for legend, points in shown[title].items()
        }

    assert counts("Terminations by outcome") == Counter(each["outcome"] for each in good + bad)
    assert (counts("Terminations"), counts("Failed")) == ({"Terminations": 9}, {"Failed": 3})
    assert counts("By zone") == counts("Reclaims by zone") == {"us-east-1a": 5, "us-east-1b": 2}
    assert counts("Bad endings by namespace")[f"{cluster.namespace}-shop: overridden"] == 1

    failures = {
        alert["labels"]["outcome"]: alert["annotations"]["description"]
        for alert in firing
        if alert["labels"]["alertname"] == "SpotHandlerDrainFailed"
    }
    assert failures.keys() == {"budget_overridden", "grace_cut", "pods_remaining"}
    assert all(f"ended as {outcome}" in text for outcome, text in failures.items())
    names = {alert["labels"]["alertname"].removeprefix("SpotHandler") for alert in firing}
    assert names >= {"PodsKilledUnwarned", "NoticesLate", "UnreadableMessages"}
