"""The cheapest-step path search."""

import heapq
from collections import defaultdict
from itertools import islice

from trntensor.plan.network import Legs, Network, Path

# A node is paired with at most this many holders of each index, which keeps hyperedges from being quadratic.
_MAX_PARTNERS = 24


def greedy(network: Network, *, by_growth: bool = False) -> Path:
    """Always take the cheapest step between two nodes that share an index; outer products come last.

    Cheapest means the fewest multiply-adds or, `by_growth`, the least growth in elements held.
    """
    nodes: dict[int, Legs] = {}
    holders: defaultdict[int, dict[int, None]] = defaultdict(dict)
    candidates: list[tuple[int, int, int, int]] = []
    path: list[tuple[int, int]] = []

    def joined(left: int, right: int) -> Legs:
        summed = {index for index in nodes[left] & nodes[right] if len(holders[index]) == 2}
        return (nodes[left] | nodes[right]) - (summed - network.output)

    def offer(node: int) -> None:
        partners = {
            other for index in nodes[node] for other in islice(reversed(holders[index]), _MAX_PARTNERS)
        }
        for other in partners - {node}:
            flops = network.size(nodes[other] | nodes[node])
            growth = (
                network.size(joined(other, node)) - network.size(nodes[other]) - network.size(nodes[node])
            )
            first, second = (growth, flops) if by_growth else (flops, growth)
            heapq.heappush(candidates, (first, second, min(other, node), max(other, node)))

    def add(node: int, legs: Legs) -> None:
        nodes[node] = legs
        for index in legs:
            holders[index][node] = None

    def contract(left: int, right: int) -> int:
        legs = joined(left, right)
        for node in (left, right):
            for index in nodes.pop(node):
                del holders[index][node]
        add(len(network.inputs) + len(path), legs)
        path.append((left, right))
        return len(network.inputs) + len(path) - 1

    for node, legs in enumerate(network.inputs):
        add(node, legs)
    for node in list(nodes):
        offer(node)
    while candidates:
        *_, left, right = heapq.heappop(candidates)
        if left in nodes and right in nodes:
            offer(contract(left, right))

    rest = sorted((network.size(legs), node) for node, legs in nodes.items())
    while len(rest) > 1:
        node = contract(heapq.heappop(rest)[1], heapq.heappop(rest)[1])
        heapq.heappush(rest, (network.size(nodes[node]), node))
    return tuple(path)
