"""Random input for (T), and its energy from whole six-index arrays."""

from itertools import permutations

import numpy as np
import torch


def triples_inputs(nocc, nvir, naux=5, irreps=None, seed=0):
    rng = np.random.default_rng(seed)
    i, a = map(np.array, irreps or ([0] * nocc, [0] * nvir))
    i, a = i.astype(int), a.astype(int)
    naux = naux if irreps is None else 16
    q = np.arange(naux) % (1 if irreps is None else 8)

    def allowed(*axes):
        total = np.zeros((), int)
        for ids in axes:
            total = total[..., None] ^ ids
        return rng.normal(size=total.shape) * (total == 0) / 10

    t2, b_oo, b_vv = allowed(i, i, a, a), allowed(q, i, i), allowed(q, a, a)
    arrays = (
        allowed(i, a),
        t2 + t2.transpose(1, 0, 3, 2),
        b_oo + b_oo.swapaxes(1, 2),
        allowed(q, i, a),
        b_vv + b_vv.swapaxes(1, 2),
        -0.3 - rng.random(nocc),
        0.1 + 2 * rng.random(nvir),
    )
    return [torch.from_numpy(array) for array in arrays]


def triples_oracle(*inputs):
    t1, t2, b_oo, b_ov, b_vv, eo, ev = (np.asarray(each) for each in inputs)
    ovvv, ovoo = np.einsum("Qia,Qbf->iabf", b_ov, b_vv), np.einsum("Qkc,Qjm->kcjm", b_ov, b_oo)
    g = np.einsum("Qia,Qjb->iajb", b_ov, b_ov)
    w = np.einsum("iabf,kjcf->ijkabc", ovvv, t2, optimize=True)
    w = w - np.einsum("imab,kcjm->ijkabc", t2, ovoo, optimize=True)
    y = np.einsum("iajb,kc->ijkabc", g, t1) / 2
    w, y = (sum(x.transpose(*p, *np.add(p, 3)) for p in permutations(range(3))) for x in (w, y))
    weights = {"abc": 4, "bca": 1, "cab": 1, "acb": -2, "bac": -2, "cba": -2}
    z = sum(c * np.einsum(f"ijk{order}->ijkabc", w) for order, c in weights.items())
    d = np.add.outer(*(np.add.outer(np.add.outer(e, e), e) for e in (eo, -ev)))
    return float(((w + y) * z / d).sum() / 3)
