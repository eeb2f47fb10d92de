"""`nl.NkiTensor`: a strided view of a tile or of HBM, and the rules for taking one view of another."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, NoReturn

from trntensor.nki.emulator import dtypes
from trntensor.nki.emulator.enums import PSUM, SBUF, MemoryRegion
from trntensor.nki.emulator.errors import KernelError, NotModelledError
from trntensor.nki.emulator.patterns import Shape, dense_strides, reshaped_strides, span
from trntensor.nki.emulator.values import Register, integer, integers

MAX_AXES = 5
_slice = slice  # the class below has a method of this name


class Indirect(NamedTuple):
    """A run-time index, which moves a view on by `stride` elements for each unit."""

    source: "NkiTensor | Register"
    stride: int
    per_row: bool  # a column of indices, one for each row of the view


class NkiTensor:
    """Strides and offset count elements. On chip, axis 0 is the partitions and its stride is a whole row."""

    __slots__ = (
        "_data", "_home", "_indirect", "_on_chip", "_region", "buffer", "dtype", "offset", "shape", "strides",
    )  # fmt: skip

    def __init__(
        self,
        home: Any,
        data: dtypes.Array | None,
        shape: Shape,
        strides: Shape,
        offset: int,
        dtype: str,
        indirect: Indirect | None = None,
    ) -> None:
        if len(shape) > MAX_AXES:
            raise KernelError(f"a view has at most {MAX_AXES} axes, not shape {shape}")
        self._home = home  # a Tile or an HbmBlock
        self._data = data  # the bytes of all of `home`, or None on meta tensors
        self._indirect = indirect
        self._region: Any = None
        self.buffer: MemoryRegion = home.buffer
        self._on_chip = self.buffer is SBUF or self.buffer is PSUM
        self.shape, self.strides, self.offset, self.dtype = shape, strides, offset, dtype

    def __repr__(self) -> str:
        return f"{self.buffer.name} {self.dtype}{list(self.shape)}"

    @property
    def name(self) -> str:
        return self._home.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def is_contiguous(self) -> bool:
        dense = dense_strides(self.shape)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True))

    def is_indirect(self) -> bool:
        return self._indirect is not None

    def get_pattern(self) -> list[list[int]]:
        return [[stride, extent] for stride, extent in zip(self.strides, self.shape, strict=True)]

    def __getitem__(self, key: Any) -> "NkiTensor":
        items = key if type(key) is tuple else (key,)
        old_shape, old_strides = self.shape, self.strides
        if len(items) != len(old_shape) or items[0] is Ellipsis or items[-1] is Ellipsis:
            items = self._one_per_axis(items)
        shape, strides, offset = [], [], self.offset
        for axis, item in enumerate(items):
            extent, stride = old_shape[axis], old_strides[axis]
            if type(item) is _slice:
                start, stop = item.start, item.stop
                if type(start) is not int or start < 0:
                    start = 0 if start is None else _bound(start, extent)
                if type(stop) is not int or stop < 0:
                    stop = extent if stop is None else _bound(stop, extent)
                if not 0 <= start < stop <= extent:
                    raise KernelError(
                        f"slice {start}:{stop} is empty or out of bounds on axis {axis} of {self}"
                    )
                offset += start * stride
                count = stop - start
                if item.step is not None and item.step != 1:
                    if integer(item.step, "a slice's step") < 1:
                        raise KernelError(f"a slice's step must be positive, not {item.step}")
                    self._free_axis(axis, "stride")
                    count, stride = -(-count // item.step), stride * item.step
                shape.append(count)
                strides.append(stride)
            elif item is Ellipsis:
                shape.append(extent)
                strides.append(stride)
            else:
                index = item if type(item) is int else integer(item, "an index")
                if not -extent <= index < extent:
                    raise KernelError(f"index {index} is out of bounds on axis {axis} of {self}")
                offset += index % extent * stride
                if axis == 0 and self._on_chip:
                    shape.append(1)
                    strides.append(stride)
        if self._indirect and self._indirect.per_row and items[0] not in (_slice(None), Ellipsis):
            raise KernelError("the rows of a view with a vector of indices cannot be sliced")
        if len(shape) <= self._on_chip:
            shape.append(1)
            strides.append(1)
        return NkiTensor(
            self._home, self._data, tuple(shape), tuple(strides), offset, self.dtype, self._indirect
        )

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> "NkiTensor":
        return self[(_slice(None),) * self._axis(dim) + (_slice(start, end, step),)]

    def select(self, dim: int, index: Any) -> "NkiTensor":
        dim = self._axis(dim)
        if not isinstance(index, NkiTensor):
            return self[(_slice(None),) * dim + (index,)]
        self._free_axis(dim, "index at run time")
        return self.select(dim, 0)._indexed_by(index, self.strides[dim], per_row=False)

    def vector_select(self, dim: int, vector_offset: "NkiTensor") -> "NkiTensor":
        if dim != 0 or not isinstance(vector_offset, NkiTensor):
            raise KernelError("vector_select takes dim=0 and a column of indices")
        rows = self._with((vector_offset.shape[0], *self.shape[1:]), self.strides)
        return rows._indexed_by(vector_offset, self.strides[0], per_row=True)

    def permute(self, dims: Sequence[int]) -> "NkiTensor":
        dims = integers(dims, "permute's dims")
        if sorted(dims) != list(range(self.ndim)):
            raise KernelError(f"{dims} is not a permutation of the axes of {self}")
        if dims[0] != 0:
            self._free_axis(0, "move")
        return self._with(tuple(self.shape[d] for d in dims), tuple(self.strides[d] for d in dims))

    def broadcast(self, dim: int, size: int) -> "NkiTensor":
        dim = self._free_axis(self._axis(dim), "broadcast")
        if self.shape[dim] != 1 or integer(size, "broadcast's size") < 1:
            raise KernelError(f"cannot broadcast axis {dim} of {self} to {size}: it must have size 1")
        return self._spliced(dim, dim + 1, (size,), (0,))

    def expand_dim(self, dim: int) -> "NkiTensor":
        dim = self._free_axis(self._axis(dim, self.ndim + 1), "move")
        return self._spliced(dim, dim, (1,), (1,))

    def squeeze_dim(self, dim: int) -> "NkiTensor":
        dim = self._free_axis(self._axis(dim), "remove")
        if self.shape[dim] != 1:
            raise KernelError(f"cannot squeeze axis {dim} of {self}: it must have size 1")
        return self.select(dim, 0)

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> "NkiTensor":
        dim = self._axis(dim)
        return self.reshape((*self.shape[:dim], *_inferred(shape, self.shape[dim]), *self.shape[dim + 1 :]))

    def flatten_dims(self, start_dim: int, end_dim: int) -> "NkiTensor":
        first, end = self._free_axis(self._axis(start_dim), "merge"), self._axis(end_dim) + 1
        if end <= first:
            raise KernelError(f"flatten_dims({start_dim}, {end_dim}) names no axes")
        return self.reshape((*self.shape[:first], prod(self.shape[first:end]), *self.shape[end:]))

    def reshape(self, shape: Sequence[int]) -> "NkiTensor":
        shape = _inferred(shape, prod(self.shape))
        kept = 1 if self._keeps_rows() else 0
        if kept and (shape[0] != self.shape[0] or len(shape) <= self._on_chip):
            self._free_axis(0, f"split or merge, as reshape to {shape} would,")
        strides = reshaped_strides(self.shape[kept:], self.strides[kept:], shape[kept:])
        if strides is None:
            raise KernelError(f"reshaping {self} with strides {self.strides} to {shape} would need a copy")
        return self._with(shape, self.strides[:kept] + strides)

    def rearrange(
        self,
        src_pattern: Sequence[Any],
        dst_pattern: Sequence[Any],
        fixed_sizes: dict[str, int] | None = None,
    ) -> "NkiTensor":
        before, after = (
            [(g,) if isinstance(g, str) else tuple(g) for g in p] for p in (src_pattern, dst_pattern)
        )
        names, order = ([name for group in groups for name in group] for groups in (before, after))
        if len(before) != self.ndim or sorted(names) != sorted(order) or len(set(names)) != len(names):
            raise KernelError(f"cannot rearrange {self} from {src_pattern} to {dst_pattern}")
        sizes: dict[str, int] = {}
        for group, extent in zip(before, self.shape, strict=True):
            given = [(fixed_sizes or {}).get(name, -1) for name in group]
            sizes.update(zip(group, _inferred(given, extent), strict=True))
        split = self.reshape([sizes[name] for name in names]).permute([names.index(name) for name in order])
        return split.reshape([prod(sizes[name] for name in group) for group in after])

    def view(self, dtype: Any) -> "NkiTensor":
        dtype = dtypes.checked(dtype)
        old, new = dtypes.ITEMSIZE[self.dtype], dtypes.ITEMSIZE[dtype]
        if self._indirect:
            raise KernelError("a view with a run-time index cannot change its dtype")
        if old == new:
            return NkiTensor(self._home, self._data, self.shape, self.strides, self.offset, dtype)
        counts = [count * old for count in (self.offset, self.shape[-1], *self.strides[:-1])]
        if (self.strides[-1] != 1 and self.shape[-1] > 1) or any(count % new for count in counts):
            raise KernelError(f"cannot view {self} as {dtype}: its last axis must be contiguous and aligned")
        offset, last, *strides = (count // new for count in counts)
        return NkiTensor(self._home, self._data, (*self.shape[:-1], last), (*strides, 1), offset, dtype)

    reinterpret_cast = view

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: Any = None,
        vector_offset: Any = None,
        indirect_dim: int = 0,
        dtype: Any = None,
    ) -> "NkiTensor":
        if self.offset or self._indirect:
            raise KernelError(
                "call ap() on a whole tensor: AWS's documents disagree on a parent view's offset"
            )
        pairs = [integers(pair, "an access pattern's [stride, count]") for pair in pattern]
        if not pairs or any(len(pair) != 2 or pair[1] < 1 for pair in pairs):
            raise KernelError(
                f"an access pattern is [[stride, count], ...] with positive counts, not {pattern}"
            )
        strides, shape = zip(*pairs, strict=True)
        if min(strides) < 0:
            raise NotModelledError(f"the emulator does not model negative strides: {pattern}")
        dtype = self.dtype if dtype is None else dtypes.checked(dtype)
        offset = 0 if offset is None else integer(offset, "ap's offset")
        if self._on_chip:
            row = self._home.row_bytes / dtypes.ITEMSIZE[dtype]
            if strides[0] != row or len(shape) < 2:
                raise KernelError(
                    f"an access pattern on {self._home} needs a free axis, and a partition stride of {row:g} "
                    f"elements: got {pattern}"
                )
        view = NkiTensor(self._home, self._data, shape, strides, offset, dtype)
        if scalar_offset is None and vector_offset is None:
            if not in_bounds(view):
                raise KernelError(
                    f"access pattern {pattern} at offset {offset} is out of bounds of {self._home}"
                )
            return view
        if scalar_offset is not None and vector_offset is not None:
            raise KernelError("a view has one run-time index: give scalar_offset or vector_offset")
        if dtypes.ITEMSIZE[dtype] != dtypes.ITEMSIZE[self.dtype]:
            raise NotModelledError(
                "the emulator does not model a run-time index with a change of element size"
            )
        stride = prod(self.shape[self._free_axis(self._axis(indirect_dim), "index at run time") + 1 :])
        if vector_offset is None:
            return view._indexed_by(scalar_offset, stride, per_row=False)
        return view._indexed_by(vector_offset, stride, per_row=True)

    def indirect(self, index: Any, num_elem: int | None = None) -> NoReturn:
        raise NotModelledError("the emulator does not model NkiTensor.indirect")

    def _indexed_by(self, index: Any, stride: int, per_row: bool) -> "NkiTensor":
        if self._indirect:
            raise KernelError("a view has one run-time index")
        if per_row and self._on_chip:
            raise KernelError("only a tensor in HBM takes a vector of indices")
        shape = (self.shape[0] if per_row else 1, 1)
        is_tile = isinstance(index, NkiTensor) and index.buffer is SBUF and index.shape == shape
        if not (
            (is_tile and index.dtype in ("int32", "uint32")) or (isinstance(index, Register) and not per_row)
        ):
            kinds = f"an int32 or uint32 SBUF tile of shape {shape}" + ("" if per_row else ", or a register")
            raise KernelError(f"a run-time index is {kinds}: got {index!r}")
        indirect = Indirect(index, stride, per_row)
        return NkiTensor(self._home, self._data, self.shape, self.strides, self.offset, self.dtype, indirect)

    def _with(self, shape: Shape, strides: Shape) -> "NkiTensor":
        return NkiTensor(self._home, self._data, shape, strides, self.offset, self.dtype, self._indirect)

    def _spliced(self, first: int, end: int, shape: Shape, strides: Shape) -> "NkiTensor":
        return self._with(
            self.shape[:first] + shape + self.shape[end:], self.strides[:first] + strides + self.strides[end:]
        )

    def _one_per_axis(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        gaps = [place for place, item in enumerate(items) if item is Ellipsis]
        missing = self.ndim - len(items) + len(gaps)
        if missing < 0 or len(gaps) > 1:
            raise KernelError(f"too many indices for {self}")
        place = gaps[0] if gaps else len(items)
        return items[:place] + (_slice(None),) * missing + items[place + 1 :]

    def _axis(self, dim: int, count: int = 0) -> int:
        count = count or len(self.shape)
        if not -count <= integer(dim, "an axis") < count:
            raise KernelError(f"{self} has no axis {dim}")
        return dim % count

    def _keeps_rows(self) -> bool:
        return self._on_chip or (self._indirect is not None and self._indirect.per_row)

    def _free_axis(self, axis: int, verb: str) -> int:
        if axis == 0 and self._keeps_rows():
            raise KernelError(f"no view may {verb} the partition axis of {self}")
        return axis

    def _refuse(self, *_: Any) -> NoReturn:
        raise KernelError(f"a tensor ({self}) has no Python operators or truth: call an instruction")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __mod__ = __pow__ = __matmul__ = __neg__ = __abs__ = __and__ = __or__ = __xor__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = __iter__ = _refuse

    def __eq__(self, other: object) -> bool:
        return False if other is None else self._refuse()

    __hash__ = object.__hash__


def in_bounds(view: NkiTensor) -> bool:
    """Whether a view lies inside its storage and, on chip, each of its rows inside one partition."""
    if view.offset < 0:
        return False
    if not view._on_chip:
        return (view.offset + span(view.shape, view.strides)) * dtypes.ITEMSIZE[
            view.dtype
        ] <= view._home.nbytes
    partition, start = divmod(view.offset, view.strides[0])
    fits = start + span(view.shape[1:], view.strides[1:]) <= view.strides[0]
    return fits and partition + view.shape[0] <= view._home.shape[0]


def _bound(value: Any, extent: int) -> int:
    value = integer(value, "a slice's bound")
    return value + extent if value < 0 else value


def _inferred(shape: Sequence[int], size: int) -> Shape:
    """The shape of `size` elements, with its one -1 filled in."""
    given = shape = integers(shape, "a shape")
    if shape.count(-1) == 1 and 0 not in shape:
        shape = tuple(size // -prod(given) if extent == -1 else extent for extent in given)
    if not shape or min(shape) < 1 or prod(shape) != size:
        raise KernelError(f"shape {given} does not hold {size} elements")
    return shape
