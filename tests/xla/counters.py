"""What torch-xla's own counters say that a block of code did."""

import os
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Left to choose a device, torch-xla goes looking for TPUs over the network.
os.environ["PJRT_DEVICE"] = "CPU"

import torch_xla
from torch_xla.debug import metrics

_by_stand_in = Counter()


def _totals():
    def metric(name, column):
        return int((metrics.metric_data(name) or (0, 0))[column])

    torch_xla._XLAC._xla_wait_device_ops([])
    totals = Counter(
        up_bytes=metric("OutboundData", 1),
        down_bytes=metric("InboundData", 1),
        compiles=metric("CompileTime", 0),
        graphs=metric("ExecuteTime", 0),
    )
    # Torch-xla counts under this prefix each operation that it had to run on the host.
    totals.update({name: metrics.counter_value(name) for name in metrics.counter_names() if "aten::" in name})
    return totals - _by_stand_in


@contextmanager
def counted():
    """Yield a Counter that, after the block, holds only what is not zero."""
    before, seen = _totals(), Counter()
    yield seen
    seen.update(_totals() - before)


def fallbacks(seen):
    return [name for name in seen if "aten::" in name]


def carry(emulate, args, tensors):
    """Stand in for a kernel in a graph. The trip to the emulator and back is left out of the counts."""
    for tensor in tensors:
        graph = torch_xla._XLAC._get_xla_tensors_text([tensor])
        assert graph.count("%") == 1, f"a kernel would be compiled together with the work before it: {graph}"
    with counted() as seen:
        outputs = emulate(tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
        # Computed, as a kernel's outputs are: an uploaded tensor is read back from a copy on the host.
        outputs = tree_map_only(torch.Tensor, lambda tensor: -(-tensor).to(tensors[0].device), outputs)
        torch_xla._XLAC._xla_sync_multi(tree_leaves(outputs), devices=[], wait=True)
    _by_stand_in.update(seen)
    return outputs
