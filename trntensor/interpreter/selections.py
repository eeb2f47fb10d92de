"""A gather on the chip, which cannot scatter: a sum of selected rows and columns. Its tables go up once."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from trntensor.backends.site import Function, Site
from trntensor.backends.structured import indexed
from trntensor.formats.split_tensor import split_resident
from trntensor.nki.launch import MAX_INTEGER
from trntensor.runtime.dtypes import WIDE_DTYPES
from trntensor.structure.moves import Gather, Selection, Separable, separable


def can_index(gather: Gather, source_size: int) -> bool:
    """Whether the chip can hold every index exactly."""
    if source_size < MAX_INTEGER:
        return source_size > 0
    found = separable(gather, source_size)
    return found is not None and max(found.width, source_size // found.width) < MAX_INTEGER


def _by_element(gather: Gather) -> Separable:
    """Any gather, as one of the rows of a matrix that has one column."""
    targets, sources, weights = indexed(gather)
    rows, factors = (np.zeros((len(sources), gather.size), kind) for kind in (np.int64, np.float64))
    rows[:, targets], factors[:, targets] = sources, 1 if weights is None else weights
    return Separable(1, tuple(Selection(r, None, f, None) for r, f in zip(rows, factors, strict=True)))


def bind(gather: Gather, site: Site) -> Function:
    (size,), dtype = site.operands[0].shape, site.result.dtype

    def uploaded(table: np.ndarray, kind: torch.dtype) -> Tensor:
        tensor = torch.from_numpy(table).to("meta" if site.result.device.type == "meta" else "cpu", kind)
        return split_resident(site.device(), tensor) if kind in WIDE_DTYPES else site.device().upload(tensor)

    @cache
    def prepared() -> tuple[int, set[int], list[tuple[dict[int, Tensor], list[Tensor]]]]:
        """A weight of 0 becomes the index of a line of zeros, since 0 times an inf is not 0."""
        width, selections = separable(gather, size) or _by_element(gather)
        padded, terms = set(), []
        for selection in selections:
            indices, factors = {}, []
            for axis, count in enumerate((size // width, width)):
                index, weights = selection[axis], selection[2 + axis]
                if weights is not None and not weights.all():
                    index = np.where(weights == 0, count, np.arange(count) if index is None else index)
                    weights = np.where(weights == 0, 1, weights)
                    padded.add(axis)
                indices[axis] = index
                if weights is not None and (weights != 1).any():
                    factors.append(uploaded(weights if axis else weights[:, None], dtype))
            terms.append((indices, factors))
        whole = {axis: np.arange((size // width, width)[axis]) for axis in padded}
        tables = ({**whole, **{axis: x for axis, x in own.items() if x is not None}} for own, _ in terms)
        there = [{axis: uploaded(index, torch.int32) for axis, index in own.items()} for own in tables]
        return width, padded, [(own, factors) for own, (_, factors) in zip(there, terms, strict=True)]

    def run(data: Tensor) -> Tensor:
        width, padded, terms = prepared()
        matrix, total = data.reshape(-1, width), None
        for axis in padded:
            matrix = torch.cat([matrix, torch.zeros_like(matrix.narrow(axis, 0, 1))], axis)
        for indices, factors in terms:
            if len(indices) == 2:
                term = matrix[indices[0].unsqueeze(1), indices[1]]
            else:
                term = matrix.index_select(*next(iter(indices.items()))) if indices else matrix
            term = term if term.dtype == dtype else term.to(dtype)
            for factor in factors:
                term = term * factor
            total = term if total is None else total + term
        assert total is not None
        return (total.clone() if total is matrix else total).reshape(-1)

    return run
