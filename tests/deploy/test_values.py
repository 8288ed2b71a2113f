"""After a change to handler/settings.py, run `python -m tests.deploy.values_schema`."""

import json

import yaml

from handler.settings import load_settings
from tests.deploy.chart import CHART, QUEUE_URL, render
from tests.deploy.values_schema import SCHEMA, settings_schema


async def settings_of_a_pod(monkeypatch, **values):
    deployment = (await render(**values))["Deployment"]
    for variable in deployment["spec"]["template"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "from-the-pod"))
    return load_settings({})


def test_the_schema_lists_the_daemons_settings():
    assert json.loads(SCHEMA.read_text())["properties"]["settings"] == settings_schema(), __doc__


def test_the_schema_describes_every_value_and_no_other():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    described = json.loads(SCHEMA.read_text())["properties"]
    assert described.keys() - {"global", "enabled"} == values.keys()


async def test_every_setting_survives_the_trip_through_the_chart(monkeypatch):
    unset = await settings_of_a_pod(monkeypatch)
    defaults = {name: each.get("default") for name, each in settings_schema()["properties"].items()}
    assert await settings_of_a_pod(monkeypatch, settings=defaults) == unset


async def test_values_reach_the_daemon_as_people_write_them(monkeypatch):
    settings = await settings_of_a_pod(
        monkeypatch,
        queueUrl=f"{QUEUE_URL}\n",
        clusterName="prod.k8s.example.com",
        fence={"namespaces": ["consul", "logging"]},
        settings={
            "stopAgents": False,
            "margin": 0,
            "hookHold": "1h30m",
            "hookNames": ["drain", "spot-handler"],
            "maintenanceLead": 1_000_000,
            "maintenanceLeads": {"AWS_EC2_INSTANCE_STOP_SCHEDULED": "24h"},
            "nodeSelector": "pool in (a, b),!gpu",
            "rebalanceMaxPercent": "25%",
        },
    )
    assert (settings.queue_url, settings.cluster_name) == (QUEUE_URL, "prod.k8s.example.com")
    assert settings.fence_namespaces == ("consul", "logging")
    assert (settings.stop_agents, settings.margin, settings.hook_hold) == (False, 0, 5400)
    assert settings.hook_names == ("drain", "spot-handler")
    assert settings.maintenance_lead == 1_000_000
    assert settings.maintenance_leads == {"AWS_EC2_INSTANCE_STOP_SCHEDULED": 86400}
    assert (settings.node_selector, settings.rebalance_max_percent) == ("pool in (a, b),!gpu", 25)
