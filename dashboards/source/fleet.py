from dashboards.source.panels import dashboard, events, graph, ranking, stat
from dashboards.source.queries import per_step, series, total

RECLAIM = 'cause=~"spot|capacity_reservation"'
RECLAIMED = series("interruptions_total", RECLAIM)
AT_RISK = series("interruptions_total", 'cause="rebalance"')
NODES = f"sum(max by (cluster) ({series('nodes')}))"
USUAL_NODES = f"sum(max by (cluster) (avg_over_time({series('nodes')}[$__range])))"
POOL = "{{instance_type}} in {{zone}}"

TOTALS = [
    stat(
        "Nodes reclaimed",
        "Spot and Capacity Reservation warnings in the time range.",
        f"{total(RECLAIMED)} or vector(0)",
    ),
    stat(
        "Share of the fleet",
        "Those warnings over the average number of nodes, on-demand ones included.",
        f"({total(RECLAIMED)} or vector(0)) / ({USUAL_NODES} > 0)",
        "percentunit",
    ),
    stat(
        "Pools hit",
        "Pairs of instance type and zone that lost a node.",
        f"count({total(RECLAIMED, 'instance_type, zone')} > 0) or vector(0)",
    ),
    stat(
        "Rebalance recommendations",
        "AWS's early signals that an instance is at raised risk, in the time range.",
        f"{total(AT_RISK)} or vector(0)",
    ),
]

WHICH = [
    ranking(
        "By instance type",
        "Nodes reclaimed. These are counts: a type that you run more of loses more.",
        "{{instance_type}}",
        total(RECLAIMED, "instance_type"),
    ),
    ranking("By zone", "Nodes reclaimed.", "{{zone}}", total(RECLAIMED, "zone")),
    ranking(
        "By pool",
        "Nodes reclaimed. AWS reclaims by pool, so more types and zones soften each loss.",
        POOL,
        total(RECLAIMED, "instance_type, zone"),
    ),
]

WHEN = [
    events(
        "Reclaims by instance type",
        "A tall bar of one colour is one type running out.",
        "{{instance_type}}",
        per_step(RECLAIMED, "instance_type"),
    ),
    events(
        "Reclaims by zone",
        "A tall bar of one colour is one zone running out.",
        "{{zone}}",
        per_step(RECLAIMED, "zone"),
    ),
]

EFFECTS = [
    graph(
        "Nodes", "A dip after reclaims is capacity that was slow to come back.", {"nodes": NODES}
    ),
    ranking(
        "How reclaims ended",
        "The verdicts on reclaimed nodes.",
        "{{outcome}}",
        total(series("terminations_total", RECLAIM), "outcome"),
    ),
    ranking(
        "Recommendations by pool",
        "Rebalance recommendations. These pools may be reclaimed next.",
        POOL,
        total(AT_RISK, "instance_type, zone"),
    ),
]

DASHBOARD = dashboard(
    "spot-handler-fleet",
    "spot-handler / Spot fleet",
    "Which instance types and zones AWS reclaims, and when.",
    "7d",
    {
        "What gets reclaimed?": [TOTALS, WHICH],
        "When?": [WHEN],
        "With what effect?": [EFFECTS],
    },
)
