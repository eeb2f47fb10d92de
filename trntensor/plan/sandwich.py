"""Finding the work of the fused transform kernel, `mi,na,mnP->iaP`, under any labels and in any order."""

from dataclasses import dataclass

from trntensor.plan.records import Equation


@dataclass(frozen=True)
class Sandwich:
    """A three-axis operand, of which two axes are each transformed by a matrix."""

    operands: tuple[int, int, int]  # the three-axis one, then the left and right matrices
    axes: tuple[tuple[int, ...], ...]  # that permute them to `layout`, (m, i) and (n, a)
    layout: str  # "mnP" or "Pmn"
    output_axes: tuple[int, ...]  # that permute (i, a, P) to the output
    extents: tuple[int, int, int, int]  # of m, i, a and P


def find_sandwich(equation: Equation) -> Sandwich | None:
    inputs, output = equation.inputs, equation.output
    if sorted(map(len, inputs)) != [2, 2, 3] or len(output) != 3 or len(equation.extents) != 5:
        return None
    middle = max(range(3), key=lambda operand: len(inputs[operand]))
    filling = inputs[middle]
    summed = [index for index in filling if index not in output]
    holders = [[n for n, term in enumerate(inputs) if n != middle and index in term] for index in summed]
    if len(set(summed)) != 2 or len(summed) != 2 or sorted(holders) != [[n] for n in range(3) if n != middle]:
        return None
    (p,) = (index for index in filling if index in output)
    (left,), (right,) = holders
    i, a = (sum(inputs[operand]) - index for operand, index in zip((left, right), summed, strict=True))
    if {i, a, p} != set(output):
        return None
    layout, wanted = ("Pmn", (p, *summed)) if filling[0] == p else ("mnP", (*summed, p))
    orders = zip((middle, left, right), (wanted, (summed[0], i), (summed[1], a)), strict=True)
    axes = tuple(tuple(map(inputs[operand].index, order)) for operand, order in orders)
    extents = equation.extents[summed[0]], equation.extents[i], equation.extents[a], equation.extents[p]
    return Sandwich((middle, left, right), axes, layout, tuple(map((i, a, p).index, output)), extents)
