from dashboards.source.panels import BAD_IF_ANY, dashboard, events, graph, ranking, stat
from dashboards.source.queries import per_step, quantile, series, total

TERMINATIONS = series("terminations_total")
FINISHED = total(series("terminations_total", 'outcome!="cancelled"'))
CLEAN = total(series("terminations_total", 'outcome="clean"'))
FAILED = total(series("terminations_total", 'outcome!~"clean|cancelled"'))


def worst(gauge: str) -> str:
    return f"max({series(gauge)})"


def once_per_cluster(gauge: str) -> str:
    """For what several replicas report at once."""
    return f"sum(max by (cluster) ({series(gauge)}))"


HEALTH = [
    stat(
        "Ready replicas",
        "Replicas that pass /readyz. Each of them takes in notices.",
        f"sum({series('ready')}) or vector(0)",
        steps=[(None, "red"), (1, "yellow"), (2, "green")],
    ),
    stat(
        "Leaders",
        "Replicas that lead drains. Each cluster needs one.",
        f"sum({series('leader')}) or vector(0)",
        steps=[(None, "red"), (1, "green")],
    ),
    stat(
        "Since the last poll",
        "Since SQS last answered any replica, in the worst cluster. A poll lasts up to 20 s.",
        f"time() - min(max by (cluster) ({series('last_poll_timestamp_seconds')}))",
        "s",
        steps=[(None, "green"), (90, "red")],
    ),
    stat(
        "Paused replicas",
        "A paused handler marks nodes and holds hooks, but evicts nothing.",
        f"sum({series('paused')})",
        steps=BAD_IF_ANY,
    ),
    stat(
        "Nodes covered",
        "Nodes that are EC2 instances and match the node selector.",
        once_per_cluster("nodes"),
    ),
    stat(
        "Version",
        "The versions that are running.",
        f"group by (version) ({series('build_info')})",
        label="version",
    ),
]

NOW = [
    stat(
        "Nodes draining",
        "Terminations that have no verdict yet.",
        f"sum({series('terminations_active')})",
    ),
    stat(
        "Pods blocked",
        "Pods whose eviction is being refused, usually by a disruption budget.",
        once_per_cluster("pods_blocked"),
        steps=[(None, "green"), (1, "yellow")],
    ),
    stat(
        "Longest block",
        "How long the longest of them has been refused. SpotHandlerDrainBlocked fires at 15 min.",
        worst("longest_block_seconds"),
        "s",
        steps=[(None, "green"), (60, "yellow"), (900, "red")],
    ),
    stat(
        "Hooks held",
        "Instances that Auto Scaling is keeping for us.",
        once_per_cluster("hooks_held"),
    ),
    stat(
        "Hook time used",
        "The share of its time that the worst hook has used. At 75% it pages.",
        worst("hook_time_used_ratio"),
        "percentunit",
        steps=[(None, "green"), (0.5, "yellow"), (0.75, "red")],
    ),
    stat(
        "Messages held",
        "Taken from the queue but not yet recorded on a Node. They pile up while the API is down.",
        f"sum({series('messages_held')})",
        steps=[(None, "green"), (10, "yellow")],
    ),
]

TOTALS = [
    stat("Terminations", "Verdicts in the time range, but for cancelled ones.", FINISHED),
    stat(
        "Clean",
        "The share of them in which everything stopped in time and every budget was kept.",
        f"{CLEAN} / ({FINISHED} > 0)",
        "percentunit",
        steps=[(None, "red"), (0.9, "yellow"), (0.99, "green")],
    ),
    stat("Failed", "Verdicts other than clean and cancelled.", FAILED, steps=BAD_IF_ANY),
    stat(
        "Pods killed unwarned",
        "Pods that had not been told to stop when their deadline came.",
        total(series("pods_total", 'ending="unwarned"')),
        steps=BAD_IF_ANY,
    ),
]

VERDICTS = [
    events(
        "Terminations by outcome",
        "Every verdict. The log line with event=verdict names the node and the pods.",
        "{{outcome}}",
        per_step(TERMINATIONS, "outcome"),
    ),
    ranking(
        "Terminations by cause and outcome",
        "Verdicts in the time range.",
        "{{cause}}: {{outcome}}",
        total(TERMINATIONS, "cause, outcome"),
    ),
]

ENDINGS = [
    ranking(
        "Pods by ending",
        "How the workload pods of drained nodes ended, in the time range.",
        "{{ending}}",
        total(series("pods_total"), "ending"),
    ),
    ranking(
        "Bad endings by namespace",
        "Whose pods did not end cleanly, in the time range.",
        "{{namespace}}: {{ending}}",
        total(series("pod_bad_endings_total"), "namespace, ending"),
    ),
    ranking(
        "Agents",
        "DaemonSet pods on drained nodes. One that returned needs the fence in its namespace.",
        "{{result}}",
        total(series("agents_total"), "result"),
    ),
    ranking(
        "Lifecycle hooks",
        "How lifecycle actions were settled, in the time range.",
        "{{transition}}: {{result}}",
        total(series("hooks_total"), "transition, result"),
    ),
]


def median_and_worst(histogram: str) -> dict[str, str]:
    return {"median": quantile(0.5, histogram), "99th percentile": quantile(0.99, histogram)}


TIMINGS = [
    graph(
        "Delivery lag",
        "From AWS's issuing a notice to its receipt. It comes out of a spot warning's two minutes.",
        median_and_worst("notice_lag_seconds"),
        "s",
        style="points",
    ),
    graph(
        "Time to cordon",
        "From the receipt of a notice until its node is marked.",
        median_and_worst("time_to_cordon_seconds"),
        "s",
        style="points",
    ),
    graph(
        "Duration by step",
        "The 90th percentile of the time that terminations spent in each step.",
        {"{{step}}": quantile(0.9, "step_duration_seconds", "step")},
        "s",
        style="points",
    ),
    graph(
        "Time to spare",
        "Time left before the deadline at the verdict. Low is bad; an hour means an hour or more.",
        {
            "median": quantile(0.5, "time_to_spare_seconds"),
            "10th percentile": quantile(0.1, "time_to_spare_seconds"),
        },
        "s",
        style="points",
    ),
]

INTAKE = [
    ranking(
        "Notices",
        "What became of each notice. Foreign ones are about instances outside this cluster.",
        "{{cause}}: {{result}}",
        total(series("notices_total"), "cause, result"),
    ),
    events(
        "Messages",
        "Messages received, by what they held. An unreadable one counts each time it comes back.",
        "{{result}}",
        per_step(series("messages_total"), "result"),
    ),
    events(
        "API errors",
        "Failed requests. A budget's refusal, a conflict or a missing object is no error.",
        "{{api}}: {{kind}}",
        per_step(series("api_errors_total"), "api, kind"),
    ),
]


def peak(gauge: str, by: str = "") -> str:
    """A drain can begin and end within one step."""
    most = f"max by (cluster, {by or 'cause'}) (max_over_time({series(gauge)}[$__interval]))"
    return f"sum by ({by}) ({most})" if by else f"sum({most})"


LEVELS = [
    graph(
        "Drains, blocked pods and hooks",
        "The most at once in each step.",
        {
            "nodes draining": peak("terminations_active"),
            "pods blocked": peak("pods_blocked"),
            "hooks held": peak("hooks_held"),
        },
    )
]

HANDOVERS = [
    stat(
        "Replaced first",
        "Pods that were evicted only once a successor was Ready.",
        total(series("surges_total", 'result="replaced"')),
    ),
    stat(
        "Without a successor",
        "Pods whose successor was late or not allowed. The verdict names them under not_surged.",
        total(series("surges_total", 'result!="replaced"')),
        steps=[(None, "green"), (1, "yellow")],
    ),
    stat(
        "Failed deregistrations",
        "Times that AWS denied taking an instance out of a load balancer.",
        total(series("deregistrations_total", 'result="failed"')),
        steps=BAD_IF_ANY,
    ),
    stat(
        "Drains with volumes left",
        "Drains that ended with a volume still attached. Its pod may start late elsewhere.",
        total(series("volume_waits_total", 'result="left"')),
        steps=[(None, "green"), (1, "yellow")],
    ),
]

WAITS = [
    graph(
        "Waits for successors, room and load balancers",
        "The most at once in each step.",
        {
            "released pods": peak("released_pods"),
            "pods awaiting room": peak("pods_awaiting_room"),
            "instances deregistering": peak("deregistering"),
        },
    ),
    graph(
        "Cores leaving, by pool",
        "The CPU that the workloads on draining nodes request, and will need elsewhere.",
        {"{{pool}}": peak("leaving_cpu_cores", "pool")},
    ),
]

DASHBOARD = dashboard(
    "spot-handler-overview",
    "spot-handler / Overview",
    "Whether the handler is healthy, what is at risk now, and whether terminations are clean.",
    "6h",
    {
        "Is it healthy?": [HEALTH],
        "What is at risk now?": [NOW, LEVELS],
        "Are terminations clean?": [TOTALS, VERDICTS, ENDINGS],
        "Are traffic and volumes handed over?": [HANDOVERS, WAITS],
        "Where does the time go?": [TIMINGS],
        "What comes in?": [INTAKE],
    },
)
