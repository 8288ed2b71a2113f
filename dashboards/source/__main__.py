import json
from pathlib import Path

from dashboards.source import fleet, overview

DASHBOARDS = {"overview.json": overview.DASHBOARD, "spot-fleet.json": fleet.DASHBOARD}

if __name__ == "__main__":
    for name, dashboard in DASHBOARDS.items():
        (Path(__file__).parents[1] / name).write_text(json.dumps(dashboard, indent=2) + "\n")
