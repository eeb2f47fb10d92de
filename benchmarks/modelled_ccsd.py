"""One DF-CCSD iteration on the cycle model, against the Tensor engines' limit."""

import torch

import trntensor
from benchmarks.harness import table
from trntensor.cc import diis
from trntensor.cc.equations import Hamiltonian
from trntensor.cc.solver import Solver
from trntensor.cc.spaces import Spaces
from trntensor.chemistry.call import start_call
from trntensor.nki.targets import gemm_seconds
from trntensor.runtime.ranks import SOLO


def multiply_adds(o: int, v: int, naux: int) -> int:
    """The packed ladder on stored integrals, four rings, four assemblies and the occupied ladder."""
    return (o * v * (o + v)) ** 2 // 4 + 4 * (o * v) ** 3 + 4 * (o * v) ** 2 * naux + o**4 * v**2


def run(quick: bool) -> str:
    o, v, naux = (2, 3, 4) if quick else (30, 250, 900)
    shapes = [(*lead, *pair) for lead in ((), (naux,)) for pair in ((o, o), (o, v), (v, v))]
    h = Hamiltonian(*(torch.empty(shape, dtype=torch.float64, device="meta") for shape in shapes))
    with trntensor.nki.profile("trn2", 2) as setup:
        call = start_call("dfccsd", [h.f_oo], torch.float64, "float32", "fast", None)
        solver = Solver(call, SOLO, Spaces((0,) * o, (0,) * v, (0,) * naux), h, lambda tensor: tensor)
        weight = trntensor.to_xla(torch.empty((), device="meta"))
    with trntensor.nki.profile("trn2", 2) as report:
        amplitudes, steps, _ = solver.step()
        for _ in range(diis.SPACE):
            diis.overlap(steps, [step.detach() for step in steps])
        diis.combination([amplitudes] * diis.SPACE, [weight] * diis.SPACE)
    limit = gemm_seconds(report.target, multiply_adds(o, v, naux), True, report.lnc)
    torch_ops = sum(each.name.startswith("torch ") for each in report.compilations)
    columns = {
        "o, v, naux": f"{o}, {v}, {naux}",
        "Set-up, ms": f"{setup.seconds * 1e3:.0f}",
        "Iteration, ms": f"{report.seconds * 1e3:.0f}",
        "Over the limit": f"{report.seconds / limit:.2f}",
        "Launches": len(report.launches),
        "Kernels": len({launch.kernel for launch in report.launches}),
        "Their variants": len(report.compilations) - torch_ops,
        "Distinct torch operations": torch_ops,
    }
    return (
        "Modelled on trn2 with lnc=2, in float32 with no point group: an iteration of `dfccsd`, with a "
        "full DIIS history. The limit is the packed ladder on stored integrals, four rings, four assemblies "
        f"and the occupied ladder on full Tensor engines, {limit * 1e3:.0f} ms. Each variant and each torch "
        f"operation is compiled once.\n\n{table(list(columns), [list(columns.values())])}"
    )
