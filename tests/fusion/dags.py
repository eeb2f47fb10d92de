"""Seeded random programs of contractions, elementwise steps, views and sums."""

import random
from math import prod

import torch

import trntensor

UNARY = {
    "neg": lambda x: -x,
    "square": lambda x: x**2,
    "sqrt": lambda x: (x.abs() + 1).sqrt(),
    "exp": lambda x: torch.exp(-x.abs()),
    "relu": torch.relu,
    "tanh": torch.tanh,
    "affine": lambda x: 1.5 - x * 2,
    "over": lambda x: 3 / (2 + x * x),
    "scale": lambda x: x / 4 - 1,
    "clone": lambda x: x.clone(),
    "unfused": lambda x: torch.cos(x),
}
BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": lambda x, y: x / (y.square() + 1),
}


def aligned(tensor, have, want):
    """A view of a tensor with axes `have` that broadcasts against axes `want`."""
    tensor = tensor.permute([have.index(label) for label in want if label in have])
    return tensor[tuple(slice(None) if label in have else None for label in want)]


class Dag:
    """Values carry labels. "a" and "b" have one extent, so that a value can meet its own transpose."""

    def __init__(self, seed, extents, most_elements):
        self.rng = rng = random.Random(seed)
        self.extent = {label: rng.choice(extents) for label in "aijk"}
        self.extent["b"] = self.extent["a"]
        self.most_elements = most_elements
        self.labels = [self._some_labels() for _ in range(rng.randint(2, 4))]
        self.inputs = list(self.labels)
        self.steps = []
        count = rng.randint(3, 10)
        while len(self.steps) < count:
            labels, step = rng.choice(
                [self._unary, *[self._binary, self._contract] * 2, self._sum, self._view]
            )()
            if self._size(labels) <= most_elements:
                self.labels.append(labels)
                self.steps.append(step)
        self.results = [-1, *rng.sample(range(len(self.inputs), len(self.labels)), rng.choice([0, 0, 1, 2]))]

    def arguments(self, dtype):
        generator = torch.Generator().manual_seed(0)
        tensors = []
        for number, labels in enumerate(self.inputs):
            shape = [self.extent[label] for label in labels]
            if number % 3 == 2:  # lying in another order
                tensor = torch.randn(shape[::-1], generator=generator).permute([*range(len(shape))][::-1])
            else:
                tensor = torch.randn(shape, generator=generator)
            tensors.append(tensor.to(dtype))
        return tensors

    def function(self, einsum=trntensor.einsum):
        steps, results = self.steps, self.results

        def run(*inputs):
            values = list(inputs)
            for step in steps:
                values.append(step(values, einsum))
            return [values[result] for result in results]

        return run

    def _size(self, labels):
        return prod(self.extent[label] for label in labels)

    def _some_labels(self):
        while (
            self._size(labels := self.rng.sample("abijk", self.rng.choice([1, 2, 2, 3, 3])))
            > self.most_elements
        ):
            pass
        return labels

    def _pick(self):
        count = len(self.labels)
        value = count - 1 if self.rng.random() < 0.55 else self.rng.randrange(count)
        return value, self.labels[value]

    def _unary(self):
        (x, labels), function = self._pick(), self.rng.choice(list(UNARY.values()))
        return labels, lambda values, einsum: function(values[x])

    def _binary(self):
        (x, left), (y, right), function = self._pick(), self._pick(), self.rng.choice(list(BINARY.values()))
        if self.rng.random() < 0.4:
            right = [{"a": "b", "b": "a"}.get(label, label) for label in right]
        labels = list(dict.fromkeys(left + right))
        return labels, lambda values, einsum: function(
            aligned(values[x], left, labels), aligned(values[y], right, labels)
        )

    def _contract(self):
        (x, left), (y, right) = self._pick(), self._pick()
        if self.rng.random() < 0.4:
            right = [{"a": "b", "b": "a"}.get(label, label) for label in right]
        union = list(dict.fromkeys(left + right))
        labels = [
            label for label in union if self.rng.random() < (0.3 if label in left and label in right else 0.9)
        ]
        self.rng.shuffle(labels)
        subscripts = f"{''.join(left)},{''.join(right)}->{''.join(labels)}"
        scale = (self._size(labels) / self._size(union)) ** 0.5
        return labels, lambda values, einsum: einsum(subscripts, values[x], values[y]) * scale

    def _sum(self):
        x, labels = self._pick()
        if not labels:
            return self._unary()
        axes = self.rng.sample(range(len(labels)), self.rng.randint(1, len(labels)))
        kept = [label for axis, label in enumerate(labels) if axis not in axes]
        scale = (self._size(kept) / self._size(labels)) ** 0.5
        return kept, lambda values, einsum: values[x].sum(axes) * scale

    def _view(self):
        x, have = self._pick()
        want = list(dict.fromkeys([*have, *self.rng.sample("abijk", self.rng.choice([0, 0, 1]))]))
        self.rng.shuffle(want)
        shape = [self.extent[label] for label in want]
        return want, lambda values, einsum: aligned(values[x], have, want).expand(shape)


def assert_agrees(got, want, tolerance):
    """Compare with float64 results, relative to the largest element of each."""
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.cpu().to(theirs.dtype) - theirs).abs().max() <= tolerance * (1 + theirs.abs().max())
