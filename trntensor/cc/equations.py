"""The CCSD equations, with the singles folded into the integrals. Operands are dense or block tensors.

i, j, k, l are occupied orbitals, a, b, c, d virtual ones, and P fitting functions.
"""

from typing import Any, NamedTuple

from trntensor.contract.einsum import einsum


class Hamiltonian(NamedTuple):
    """Blocks of the Fock matrix and of B, where (pq|rs) = B[P,p,q] B[P,r,s]."""

    f_oo: Any
    f_ov: Any
    f_vv: Any
    b_oo: Any
    b_ov: Any
    b_vv: Any


class Ladders(NamedTuple):
    """Blocks of t[i,j,c,d] (pc|qd), as [i,j,p,q]."""

    oo: Any
    vo: Any
    vv: Any


def residuals(t1: Any, t2: Any, h: Hamiltonian, g: Any, x: Ladders) -> tuple[Any, Any, Any]:
    """The singles and doubles residuals, and the energy of these amplitudes. g[i,j,a,b] is (ia|jb)."""
    # B dressed with t1. Its occupied-virtual block does not change.
    y_oo = einsum("Pkc,ic->Pki", h.b_ov, t1)
    b_oo, b_vv = h.b_oo + y_oo, h.b_vv - einsum("ka,Pkc->Pac", t1, h.b_ov)
    y_ov = einsum("Pac,ic->Pia", b_vv, t1)
    b_vo = h.b_ov + y_ov - einsum("ka,Pki->Pia", t1, h.b_oo)  # as [P,i,a]

    # The Fock matrix dressed likewise, with the doubles' share of it.
    u = 2 * t2 - t2.permute(1, 0, 2, 3)
    z = einsum("ikac,Pkc->Pia", u, h.b_ov)
    w, d = y_ov + z, 2 * einsum("Pkc,kc->P", h.b_ov, t1)
    f_oo, f_ov, f_vv = (f + einsum("P,Ppq->pq", d, b) for f, b in zip(h[:3], h[3:], strict=True))
    f_vv = f_vv - einsum("kb,kc->bc", t1, f_ov)
    r1 = f_ov + einsum("ac,ic->ia", f_vv, t1) - einsum("ka,ki->ia", t1, f_oo)
    f_oo = f_oo + einsum("kc,jc->kj", f_ov, t1) - einsum("Pkl,Plj->kj", y_oo, b_oo)
    f_oo = f_oo + einsum("Pkd,Pjd->kj", h.b_ov, z)
    f_ov = f_ov - einsum("Pkl,Plc->kc", y_oo, h.b_ov)
    f_vv = f_vv - einsum("Pkb,Pkc->bc", w, h.b_ov)
    r1 = r1 + einsum("ikac,kc->ia", u, f_ov) + einsum("Pid,Pad->ia", z, b_vv) - einsum("Pka,Pki->ia", w, b_oo)

    # The rings. Their Coulomb part has low rank, and joins the integral (ai|bj) as one square.
    m = b_vo + z
    k = einsum("Pki,Pac->iakc", b_oo, b_vv)
    direct = k + einsum("ilad,kldc->iakc", t2 - t2.permute(1, 0, 2, 3), g)
    exchange = k - einsum("liad,kldc->iakc", t2, g) / 2
    r2 = (einsum("Pia,Pjb->ijab", m, m) + x.vv) / 2 - einsum("iakc,kjcb->ijab", direct, t2)
    r2 = r2 - einsum("jakc,kibc->ijab", exchange, t2)
    # The ladders, of which the virtual one is dressed here, and the Fock terms.
    r2 = r2 + einsum("ijkl,klab->ijab", (einsum("Pki,Plj->ijkl", b_oo, b_oo) + x.oo) / 2, t2)
    r2 = r2 - einsum("ijal,lb->ijab", x.vo - einsum("ka,ijkl->ijal", t1, x.oo) / 2, t1)
    r2 = r2 + einsum("ijac,bc->ijab", t2, f_vv) - einsum("ikab,kj->ijab", t2, f_oo)

    energy = einsum("Pia,Pia->", z, h.b_ov) + einsum("ia,ia->", t1, h.f_ov + f_ov)
    return r1, r2 + r2.permute(1, 0, 3, 2), energy


def correlation_energy(t1: Any, t2: Any, f_ov: Any, b_ov: Any, **options: Any) -> float:
    """The energy alone, of dense amplitudes. `options` are those of `einsum`."""
    z = 2 * einsum("ikac,Pkc->Pia", t2, b_ov, **options) - einsum("kiac,Pkc->Pia", t2, b_ov, **options)
    y = einsum("Pkc,ic->Pki", b_ov, t1, **options)
    singles = 2 * y.diagonal(0, 1, 2).sum(1).square().sum() - (y * y.mT).sum() + 2 * (f_ov * t1).sum()
    return float((z * b_ov).sum() + singles)
