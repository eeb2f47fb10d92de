"""DF-MP2 on resident tensors: each input goes up once, and one scalar comes down.

    python examples/residency.py

`pipeline` is all that a program on a Trainium needs. Here it runs on the emulator, which counts the bytes.
"""

import torch

import trntensor


def pipeline(eri, c_occ, c_vir, eps_occ, eps_vir):
    """Return the correlation energy. B is made on the device and never leaves it."""
    eri, c_occ, c_vir, eps_occ, eps_vir = map(trntensor.to_xla, (eri, c_occ, c_vir, eps_occ, eps_vir))
    b = trntensor.ao_to_mo_transform(eri, c_occ, c_vir, layout="Pmn")
    return trntensor.from_xla(trntensor.mp2_energy(b, eps_occ, eps_vir))


def made_up_molecule(nbasis=58, nocc=5, naux=140):
    """Random float32 inputs with the symmetry and the gap of real ones."""
    torch.manual_seed(0)
    eri = torch.randn(naux, nbasis, nbasis) / naux
    c_occ, c_vir = torch.linalg.qr(torch.randn(nbasis, nbasis)).Q.split([nocc, nbasis - nocc], 1)
    return eri + eri.mT, c_occ, c_vir, -0.5 - torch.rand(nocc), 0.1 + torch.rand(nbasis - nocc)


def main():
    inputs = made_up_molecule()
    with trntensor.nki.profile(target="trn2") as report:
        energy = pipeline(*inputs).item()

    eri, c_occ, c_vir, eps_occ, eps_vir = (tensor.double() for tensor in inputs)
    with trntensor.use_backend("pytorch"):
        b = trntensor.ao_to_mo_transform(eri, c_occ, c_vir, layout="Pmn")
        reference = trntensor.mp2_energy(b, eps_occ, eps_vir).item()

    print(f"energy            {energy:.7f} (float64 on the host: {reference:.7f})")
    print(f"inputs            {sum(tensor.nbytes for tensor in inputs):,} bytes")
    print(f"to the device     {report.to_device_bytes:,} bytes")
    print(f"from the device   {report.from_device_bytes:,} bytes")
    print(f"kernels           {', '.join(launch.kernel for launch in report.launches)}")
    print(f"modelled on trn2  {report.seconds * 1e3:.3f} ms")
    assert abs(energy - reference) < 1e-5 * abs(reference)


if __name__ == "__main__":
    main()
