"""The source of the dashboards. `python -m dashboards.source` writes their JSON."""
