"""Running the AO to MO transform, and its gradients, a block of auxiliary functions at a time."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from trntensor.chemistry.blocks import as_slice, cut, fit
from trntensor.chemistry.call import Call, Operand, Route, as_gradient_of, move, slice_block
from trntensor.chemistry.layouts import Layout
from trntensor.chemistry.transform_host import HostTransform
from trntensor.nki import transform as fused
from trntensor.nki.backend import KERNEL_BACKENDS, use_backend
from trntensor.nki.device import is_resident
from trntensor.nki.launch import WIDE_DTYPES, check_fits
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.progress import progress
from trntensor.runtime import probes
from trntensor.runtime.choice import Choice, choose_transform
from trntensor.runtime.guard import run_kernel
from trntensor.runtime.operands import write_block
from trntensor.runtime.workspace import new_result

# Unpacked integrals, in a block that einsum is given. The fused kernel unpacks nothing, and has no such cap.
_EINSUM_BLOCK_BYTES = 2**27


def run_transform(
    call: Call, eri: Operand, layout: Layout, c_occ: Tensor, c_vir: Tensor, out: Operand | None
) -> Operand:
    """Return B, in `out` if that is given."""
    shape = (c_occ.shape[1], c_vir.shape[1], layout.naux)
    route = call.route(partial(_choose, call, eri, layout, c_occ, c_vir))
    if call.has_nothing_to_do(route) or 0 in (*shape, layout.nbasis):
        zeros = torch.zeros(shape, dtype=call.dtype, device="meta" if call.is_meta else "cpu")
        if out is None:
            return call.deliver(zeros, call.dtype)
        write_block(out, (), zeros)
        return out
    if call.is_resident and out is None:
        check_fits(
            torch.empty(
                shape, dtype=torch.float32 if call.dtype in WIDE_DTYPES else call.dtype, device="meta"
            )
        )
    with call.arithmetic():
        if route == "host":
            target = new_result(shape, call.dtype) if out is None else out
            HostTransform(call, eri, layout, c_occ, c_vir, target).run()
            return call.deliver(target, call.dtype) if out is None else out
        for aux, block in _blocks(call, route, eri, layout, c_occ, c_vir):
            block = call.deliver(block, call.dtype)
            if out is None and len(aux) == layout.naux:
                return block
            if out is None:
                out = new_result(shape, call.dtype) if block.is_cpu else block.new_empty(shape)
            write_block(out, (slice(None), slice(None), as_slice(aux)), block)
    return out


def _choose(call: Call, eri: Operand, layout: Layout, c_occ: Tensor, c_vir: Tensor) -> Choice:
    if call.dtype.is_complex and call.backend in KERNEL_BACKENDS:
        return Choice("nki", "as real products")
    extents = (layout.nbasis, c_occ.shape[1], c_vir.shape[1], layout.naux)
    if 0 in extents:
        return Choice("host", "there is no work")
    resident = [is_resident(operand) for operand in (eri, c_occ, c_vir)]
    return choose_transform(extents, layout.name, call.dtype, resident, call.device)


def _blocks(
    call: Call, route: Route, eri: Operand, layout: Layout, c_occ: Tensor, c_vir: Tensor
) -> Iterator[tuple[range, Tensor]]:
    """Yield B by blocks of P, each where its route leaves it."""
    is_fused = route == "kernel" and not call.dtype.is_complex
    size = _block_size(call, eri, layout, c_occ.shape[1], c_vir.shape[1], is_fused)
    c_occ, c_vir = call.place(c_occ, route), call.place(c_vir, route)

    def by_einsum(block: Tensor, backend: str) -> Tensor:
        left = c_occ.conj() if call.dtype.is_complex else c_occ
        with use_backend(backend):
            return call.contract(f"mi,na,{layout.term}->iaP", left, c_vir, _unpacked(layout, block))

    with progress("transform", layout.naux, "aux") as bar:
        for aux in cut(range(layout.naux), size):
            block = call.place(slice_block(eri, layout.select(aux)), route)
            if is_fused:
                assert call.device is not None
                kernel = partial(fused.transform, call.device, block, c_occ, c_vir, layout.name)
                probe = probes.transform(call.dtype, layout.name)
                yield aux, run_kernel(call.device, probe, kernel, partial(by_einsum, block, "pytorch"))
            else:
                yield aux, by_einsum(block, "pytorch" if route == "torch" else call.backend)
            bar.update(len(aux))


def _unpacked(layout: Layout, block: Tensor) -> Tensor:
    if layout.name == "packed" and is_resident(block) and block.dtype.itemsize > 4:
        return layout.unpacked(block.cpu())  # the device cannot index split words or complex numbers
    return layout.unpacked(block)


def _block_size(call: Call, eri: Operand, layout: Layout, nocc: int, nvir: int, is_fused: bool) -> int:
    n, itemsize = layout.nbasis, max(4, call.dtype.itemsize)
    largest = max(layout.slab_size if is_fused else n * n, nocc * nvir) * itemsize
    most = max(1, min(layout.naux, ((MAX_TENSOR_BYTES - 1) if is_fused else _EINSUM_BLOCK_BYTES) // largest))
    if call.is_meta or (call.limit_bytes is None and is_resident(eri)):
        return most
    # Each block is held twice: as read and as uploaded, or as computed and as delivered.
    per_aux = 2 * (layout.slab_size + nocc * nvir)
    fixed = 2 * n * (nocc + nvir)
    if is_fused:
        return fit(call.name, call.limit_bytes, lambda size: (fixed + size * per_aux) * itemsize, most)
    fixed, per_aux = fixed + n * n, per_aux + n * n  # for unpacking
    return call.fit_for_einsum(lambda size: (fixed + size * per_aux) * itemsize, most)


def transform_gradients(
    call: Call, layout: Layout, operands: Sequence[Operand], grad: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of eri, C_occ and C_vir. They are einsums, and so can be differentiated again."""
    eri, c_occ, c_vir = operands
    dtype = call.dtype if call.precision == "fast" else call.working_dtype
    place = call.working_place
    left, right = (move(c, dtype, place) for c in (c_occ, c_vir))
    eri_parts: list[Tensor] = []
    occ_sum, vir_sum = (torch.zeros_like(c, dtype=call.working_dtype) for c in (left, right))
    term = layout.term
    size = (
        _block_size(call, eri, layout, len(grad), grad.shape[1], is_fused=False)
        if grad.numel() and len(left)
        else 1
    )
    for aux in cut(range(layout.naux), size):
        g = move(grad[:, :, as_slice(aux)], dtype, place)
        if wanted[0]:
            square = call.contract(f"mi,iaP,na->{term}", left, g, right.conj())
            eri_parts.append(as_gradient_of(eri, layout.packed_gradient(square)))
        if wanted[1] or wanted[2]:
            block = _unpacked(layout, move(slice_block(eri, layout.select(aux)), dtype, place))
            if wanted[1]:
                occ_sum = occ_sum + call.contract(f"{term},na,iaP->mi", block, right, g.conj())
            if wanted[2]:
                vir_sum = vir_sum + call.contract(f"{term},mi,iaP->na", block.conj(), left, g)
    return (
        torch.cat(eri_parts, layout.aux_axis) if eri_parts else torch.zeros_like(eri) if wanted[0] else None,
        as_gradient_of(c_occ, occ_sum) if wanted[1] else None,
        as_gradient_of(c_vir, vir_sum) if wanted[2] else None,
    )
