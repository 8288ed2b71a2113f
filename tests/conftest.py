"""Fixtures for tests that need a cluster. docs/lab.md describes them."""

from pathlib import Path

import pytest

from handler.lab import cleanup
from handler.lab.cluster import Cluster
from handler.lab.lab import Lab

CHART = Path(__file__).parent.parent / "helm" / "spot-handler"
LOG_LINES_SHOWN = 200


@pytest.fixture(scope="session")
async def lab():
    """One for each pytest process, started when a test first asks."""
    async with Lab.start(audit=True) as started:
        yield started


@pytest.fixture
async def cluster(lab):
    async with Cluster.start(lab, CHART) as started:
        yield started
    await lab.control_plane.start_api_server()  # in case the test left it stopped
    await cleanup.empty(started.api)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    cluster = getattr(item, "funcargs", {}).get("cluster")
    if report.failed and isinstance(cluster, Cluster):
        for daemon in cluster.daemons:
            report.sections.append((f"log of {daemon.name}", daemon.tail(LOG_LINES_SHOWN)))
        histories = [*cluster.pods(), *cluster.autoscaling.actions][:LOG_LINES_SHOWN]
        report.sections.append(("pods and hooks", "\n".join(map(repr, histories))))
    return report
