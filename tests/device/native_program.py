"""Use trntensor on a torch device that is really called "neuron", which a process cannot unregister."""

import sys
from pathlib import Path

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import trntensor
from examples.residency import made_up_molecule, pipeline
from tests.device import mock_sdk
from trntensor.nki import hardware

waits = []


class Module(backend_registration._DummyBackendModule):
    def synchronize(self):
        waits.append(len(mock_sdk.state.launches))


class Neuron(torch.Tensor):
    """As strict as a real device: it meets a host tensor only in a copy."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, contents):
        layout = {"strides": contents.stride(), "storage_offset": contents.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, contents.shape, dtype=contents.dtype, device="neuron:0", **layout
        )
        self.contents = contents
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is not torch.ops.aten.copy_.default:
            on_host = [
                leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is torch.Tensor and leaf.ndim
            ]
            assert not on_host, f"{func} mixes the host and the device"
        inner_args, inner_kwargs = tree_map_only(Neuron, lambda tensor: tensor.contents, (args, kwargs))
        place = inner_kwargs.pop("device", None)
        result = func(*inner_args, **inner_kwargs)
        if (place is not None and place.type == "cpu") or result is args[0]:
            return result
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, Neuron, result))


def carry(emulate, args, tensors):
    assert all(type(tensor) is Neuron and tensor.is_contiguous() for tensor in tensors)
    return tree_map_only(torch.Tensor, Neuron, emulate(tree_map_only(Neuron, lambda t: t.contents, args)))


def main(folder):
    backend_registration._setup_privateuseone_for_python_backend("neuron", Module())
    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("empty_strided", lambda *args, dtype, **_: Neuron(torch.empty_strided(*args, dtype=dtype)))
    native = hardware.NativeDevice
    with mock_sdk.machine(folder) as state:
        hardware.NativeDevice, state.carry = native, carry
        inputs = made_up_molecule(14, 3, 20)
        a, b = torch.randn(2, 128, 128)
        want = torch.tensor(0.0)
        for backend in ("pytorch", "auto", "nki", "nki"):
            waited = len(waits)
            with trntensor.use_backend(backend):
                product = trntensor.einsum("ij,kj->ik", a.T.to("neuron"), b)
                energy = pipeline(*inputs)
            want = energy if backend == "pytorch" else want
            assert product.device.type == "neuron" and energy.is_cpu
            assert torch.allclose(trntensor.from_xla(product), a.T @ b.T, atol=1e-4)
            assert torch.isclose(energy, want)
    assert state.launches[-3:] == ["matmul", "ao_to_mo", "mp2_energy"]
    assert waits and len(waits) == waited, "it waits for a variant's first launch, and for no later one"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
