"""PromQL for counting rare events.

`increase` alone misses the first event of a new series, which for an instance type or a namespace
may be the only one, and over a short step it also misses what falls between two windows.
"""


def series(name: str, *matchers: str) -> str:
    labels = ", ".join(['cluster=~"$cluster"', *matchers])
    return f"spot_handler_{name}{{{labels}}}"


def _summed(by: str, query: str) -> str:
    return f"sum by ({by}) ({query})" if by else f"sum({query})"


def _before(counter: str, span: str) -> str:
    # An hour back, so that a gap in scraping does not make an old series look new.
    return f"last_over_time({counter}[1h] offset {span})"


def total(counter: str, by: str = "") -> str:
    """Events in the dashboard's time range: the rise, and what a new series began with."""
    first = f"min_over_time({counter}[$__range]) unless {_before(counter, '$__range')}"
    parts = f'increase({counter}[$__range]) or label_replace({first}, "part", "first", "", "")'
    return f"round({_summed(by, parts)})"


def per_step(counter: str, by: str) -> str:
    """Events in each step. A series that is new, or was reset, counts with its whole value."""
    now = f"last_over_time({counter}[$__interval])"
    return _summed(by, f"{now} - {_before(counter, '$__interval')} >= 0 or {now}")


def quantile(share: float, histogram: str, by: str = "") -> str:
    """Of each step's observations. A step with none has no value."""
    buckets = per_step(series(f"{histogram}_bucket"), f"le, {by}" if by else "le")
    return f"histogram_quantile({share}, {buckets}) >= 0"
