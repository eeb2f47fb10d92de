"""DF-MP2 with the pairs of occupied orbitals dealt out to several processes.

    torchrun --nproc-per-node 2 examples/torchrun_df_mp2.py [FILE.xyz] [--basis cc-pvdz]

Rank 0 runs the SCF and sends out B, since every rank must pass the same operands. Each then sums its share of
the pairs, and all get the whole energy. With plain `python` it runs as one rank.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

import trntensor
from trntensor import read_xyz


def prepare(path, basis):
    from pyscf import df, gto, scf

    mol = gto.M(atom=read_xyz(path).for_pyscf(), basis=basis, verbose=0)
    mf = scf.RHF(mol).density_fit().run(conv_tol=1e-11)
    if not mf.converged:
        raise SystemExit("the SCF did not converge")
    packed = df.incore.cholesky_eri(mol, df.make_auxbasis(mol, mp2fit=True))
    occupied = mf.mo_occ > 0
    B = trntensor.ao_to_mo_transform(packed, mf.mo_coeff[:, occupied], mf.mo_coeff[:, ~occupied])
    return torch.from_numpy(B), mf.mo_energy[occupied], mf.mo_energy[~occupied]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", default=Path(__file__).parent / "molecules" / "water.xyz")
    parser.add_argument("--basis", default="cc-pvdz")
    arguments = parser.parse_args(argv)
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size > 1:
        dist.init_process_group("gloo")

    B, eps_occ, eps_vir = prepare(arguments.file, arguments.basis) if rank == 0 else (None, None, None)
    if size > 1:
        small = [B.shape if rank == 0 else None, eps_occ, eps_vir]
        dist.broadcast_object_list(small)
        shape, eps_occ, eps_vir = small
        B = B if rank == 0 else torch.empty(shape, dtype=torch.float64)
        dist.broadcast(B, 0)

    energy = trntensor.mp2_energy(B, eps_occ, eps_vir, distributed=True)
    print(f"rank {rank} of {size}: correlation energy {energy:.10f} hartree")
    if size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
