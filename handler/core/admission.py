"""Whose turn it is among the nodes with a rebalance recommendation."""

from collections.abc import Sequence

from handler.core.demand import rebalance_action
from handler.core.node import Node
from handler.core.notice import FURTHEST_AHEAD, Cause
from handler.core.policy import Policy, RebalanceAction

SMALLEST_STORM = 5


def next_to_admit(nodes: Sequence[Node], policy: Policy, now: float) -> Node | None:
    """The node with the oldest waiting recommendation, if the limits allow one more now."""
    recommended = [
        (notice.issued, node)
        for node in nodes
        if (notice := node.record.notices.get(Cause.REBALANCE))
        and not notice.expired(now)
        # By our own setting too, so that a forged expiry cannot keep a turn for ever.
        and -FURTHEST_AHEAD <= now - notice.issued < policy.rebalance_expiry
        and rebalance_action(node, policy) is not RebalanceAction.IGNORE
    ]
    count = len(recommended)
    if count >= SMALLEST_STORM and count * 100 > policy.rebalance_storm_percent * len(nodes):
        return None
    admitted = [node for _, node in recommended if node.record.admitted]
    if len(admitted) >= max(1, len(nodes) * policy.rebalance_max_percent // 100):
        return None
    # A start in the future is forged, and must not hold up other nodes.
    if any(0 <= now - (node.record.started or 0) < policy.rebalance_interval for node in admitted):
        return None
    waiting = [
        (issued, node)
        for issued, node in recommended
        # A node that is marked for another cause needs no turn.
        if not node.record.admitted
        and node.record.started is None
        and max(now - node.created, 0) >= policy.rebalance_min_node_age
    ]
    return min(waiting, key=lambda entry: (entry[0], entry[1].name))[1] if waiting else None
