"""Whatever a release offered or stored still works."""

import json
import pkgutil
from dataclasses import replace
from pathlib import Path

import pytest

from handler.core.deployment import Release
from handler.core.record_format import read_record, write_record
from handler.core.verdict import Finding
from tests.release import surface

HERE = Path(__file__).parent
RELEASES = {path.stem: json.loads(path.read_text()) for path in HERE.glob("[0-9]*.json")}
STORED = json.loads((HERE / "stored.json").read_text())


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("part", surface.PARTS)
def test_nothing_that_a_release_offered_has_gone(release, part):
    offered = set(RELEASES[release][part])
    assert offered
    # An event may be named where it is chosen, away from the call that logs it.
    now = surface.texts() if part == "log events" else set(surface.PARTS[part]())
    assert sorted(offered - now) == []


@pytest.mark.parametrize("release", RELEASES)
def test_its_python_names_can_be_imported(release):
    assert [name for name in RELEASES[release]["names"] if not exists(name)] == []


def exists(name):
    owner, _, member = name.rpartition(".") if "." in name.partition(":")[2] else (name, "", "")
    try:
        found = pkgutil.resolve_name(owner)
    except (ImportError, AttributeError):
        return False
    fields = (vars(base).get("__annotations__", ()) for base in getattr(found, "__mro__", ()))
    return not member or hasattr(found, member) or any(member in each for each in fields)


@pytest.mark.parametrize("stored", STORED["records"])
def test_a_stored_record_is_read_whole(stored):
    assert json.loads(write_record(read_record(json.dumps(stored)))) == stored


@pytest.mark.parametrize("stored", STORED["releases"])
def test_a_released_pods_annotation_is_read_whole(stored):
    assert json.loads(Release.read(json.dumps(stored)).write()) == stored


def test_a_rollback_can_read_every_value_that_we_may_write():
    record = read_record(json.dumps(STORED["records"][0]))
    text = write_record(replace(record, findings=dict.fromkeys(Finding, ("shop/web",))))
    assert read_record(text).findings.keys() == set(Finding)
    for name, known in STORED["values"].items():
        values = pkgutil.resolve_name(name)
        # Later findings are under a key that a release drops.
        assert sorted(json.loads(text)["findings"] if values is Finding else values) == known
