"""Small runs of the benchmark. They assert counts and order, never a time."""

import json
import sys

from handler.lab.bench import report
from handler.lab.bench.contestants import OURS, contestants
from handler.lab.bench.seeding import seeded
from handler.lab.bench.trials import run_trial
from handler.lab.bench.works import WORKS
from handler.lab.processes import run


async def test_a_storm_costs_at_most_one_and_a_half_requests_for_each_pod(tmp_path):
    work = WORKS["storm"].resized(nodes=8, pods=30)

    result = await run_trial(work, await seeded(work, tmp_path), contestants({})[OURS], 120)

    assert (result["warned"], result["cordoned"], result["unwarned"]) == (240, 8, 0)
    assert 1 < report.requests_per_pod(result) <= 1.5


async def test_the_command_saves_a_run_and_reports_it(tmp_path):
    options = ["--work=storm", "--contestant=floor", "--nodes=2", "--pods=3", "--repeats=1"]

    printed = await run(
        sys.executable, "-m", "handler.lab.bench", *options, f"--out={tmp_path}", timeout=280
    )

    saved = json.loads((tmp_path / "results.jsonl").read_text())
    assert saved["requests"] == {"pods": 6}
    assert saved["curve"][-1] == 6
    assert "| floor | 1 |" in printed
    assert (tmp_path / "pods-warned.png").read_bytes().startswith(b"\x89PNG")
