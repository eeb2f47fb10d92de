"""The bounded, deterministic search behind `optimize="auto"`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from opt_einsum import paths

from trntensor.errors import EinsumError
from trntensor.ir.equation import Equation
from trntensor.plan.greedy import greedy
from trntensor.plan.network import Legs, Network, Path

MAX_EXACT = 10  # operands; the exact search takes three times as long with each one more
_WINDOW = 7  # leaves of a subtree that is searched again exactly
_MAX_WINDOWS = 32
_FLOPS_PER_WINDOW = 10**6  # a window is not worth its time on less
_MAX_SHARING = 100_000  # pairs of operands with a common index, all of which opt_einsum's greedy weighs
_PATHS_OF_THREE = (((0, 1), (2, 3)), ((0, 2), (1, 3)), ((1, 2), (0, 3)))


def best_path(equation: Equation) -> Path:
    """The FLOP-optimal path up to `MAX_EXACT` operands. Beyond, the best of several searches, refined."""
    network = Network.of(equation)
    if len(network.inputs) <= MAX_EXACT:
        return exact(network)
    found = [greedy(network), greedy(network, by_growth=True)]
    holders = Counter(index for term in network.inputs for index in term)
    if (
        sum(count * (count - 1) // 2 for count in holders.values()) <= _MAX_SHARING
        or len(network.inputs) <= 64
    ):
        # Its heuristic can choose otherwise when it sees the indices that only one operand has.
        for terms in dict.fromkeys((network.inputs, tuple(map(frozenset, equation.inputs)))):
            steps = paths.auto(list(terms), network.output, dict(enumerate(network.extents)), None)
            found.append(from_positions(network, steps))
    path = min(found, key=network.cost)
    return refine(network, path, min(_MAX_WINDOWS, network.cost(path)[0] // _FLOPS_PER_WINDOW))


@lru_cache(maxsize=512)
def exact(network: Network) -> Path:
    """The path of fewest multiply-adds, outer products included."""
    path = greedy(network)
    if len(path) < 2:
        return path
    if len(path) == 2:
        return min(path, *_PATHS_OF_THREE, key=network.cost)
    # Indices that have the same holders act as one, and the search is quicker with fewer. It would set
    # scalars aside and multiply them in last, which an index common to all prevents.
    terms = (*network.inputs, network.output)
    merged = {frozenset(range(len(terms))): 1}
    for index in sorted(frozenset().union(*terms)):
        holders = frozenset(number for number, term in enumerate(terms) if index in term)
        merged[holders] = merged.get(holders, 1) * network.extents[index]
    *inputs, output = ({at for at, holders in enumerate(merged) if n in holders} for n in range(len(terms)))
    search = paths.DynamicProgramming(minimize="flops", cost_cap=network.cost(path)[0] + 1, search_outer=True)
    steps = search(inputs, output, dict(enumerate(merged.values())))
    return min(path, from_positions(network, steps), key=network.cost)


def refine(network: Network, path: Path, windows: int) -> Path:
    """Search again, exactly, the subtrees under the most expensive steps. The result is never worse."""
    leaves = len(network.inputs)
    legs = dict(enumerate(network.legs(path)))
    children = dict(enumerate(path, leaves))
    root = leaves + len(path) - 1
    settled: set[int] = set()

    def flops(node: int) -> int:
        return network.size(legs[children[node][0]] | legs[children[node][1]])

    costs = {node: flops(node) for node in children}
    for _ in range(windows):
        top = max((node for node in children if node not in settled), key=costs.__getitem__, default=None)
        if top is None:
            break
        settled.add(top)
        # An expensive step is often fixed by reordering its parent, so the window starts at its parent.
        top = next((node for node, pair in children.items() if top in pair), top)
        inner, frontier = [top], list(children[top])
        while len(frontier) < _WINDOW and (open_nodes := [node for node in frontier if node in children]):
            inner.append(max(open_nodes, key=costs.__getitem__))
            frontier.remove(inner[-1])
            frontier += children[inner[-1]]
        window = Network(tuple(legs[node] for node in frontier), legs[top], network.extents)
        better = exact(window)
        if window.cost(better)[0] < sum(costs[node] for node in inner):
            names = [*frontier, *reversed(inner)]
            legs.update(zip(names, window.legs(better), strict=True))
            for node, (left, right) in zip(reversed(inner), better, strict=True):
                children[node] = (names[left], names[right])
                costs[node] = flops(node)
            settled -= set(inner)
    return _in_order(children, root, leaves)


def _in_order(children: dict[int, tuple[int, int]], root: int, leaves: int) -> Path:
    """Number a tree's steps depth first."""
    number = {leaf: leaf for leaf in range(leaves)}
    path: list[tuple[int, int]] = []
    stack = [root] if children else []
    while stack:
        left, right = children[stack[-1]]
        if waiting := [node for node in (right, left) if node not in number]:
            stack += waiting
        else:
            number[stack.pop()] = leaves + len(path)
            path.append((number[left], number[right]))
    return tuple(path)


def from_positions(network: Network, steps: Iterable[Sequence[int]]) -> Path:
    """Read a path in opt_einsum's convention. A step of three or more operands is searched for pairs."""
    leaves = len(network.inputs)
    live = list(range(leaves))
    path: list[tuple[int, int]] = []
    for number, step in enumerate(steps):
        if not step or len(set(step)) != len(step) or not all(0 <= position < len(live) for position in step):
            raise EinsumError(
                f"step {number} of the path, {tuple(step)}, must name distinct positions among the "
                f"{len(live)} operand(s) left"
            )
        group = [live[position] for position in sorted(step)]
        live = [node for node in live if node not in group]
        pairs: Path = ((0, 1),) * (len(group) - 1)
        if len(group) > 2:
            legs = network.legs(tuple(path))
            inside: Legs = frozenset().union(*(legs[node] for node in group))
            kept = inside & network.output.union(*(legs[node] for node in live))
            part = Network(tuple(legs[node] for node in group), kept, network.extents)
            pairs = exact(part) if len(group) <= _WINDOW else greedy(part)
        for left, right in pairs:
            path.append((group[left], group[right]))
            group.append(leaves + len(path) - 1)
        live.append(group[-1])
    if len(live) != 1:
        raise EinsumError(f"the path leaves {len(live)} operands uncontracted")
    return tuple(path)
