"""TensorLy's Tucker decomposition of 1 / (i + j + k), with its mode products run by trntensor.

python examples/tensorly_tucker.py [--size 100]
"""

import argparse

import numpy as np
from tensorly.decomposition import tucker

from trntensor.interop import patch_tensorly


def error_of_tucker(tensor):
    fit = tucker(tensor, rank=(4, 4, 4), init="random", random_state=0).to_tensor()
    return np.linalg.norm(fit - tensor) / np.linalg.norm(tensor)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=100)
    tensor = 1 / (1 + np.indices([parser.parse_args(argv).size] * 3).sum(0))

    with patch_tensorly():
        patched = error_of_tucker(tensor)
    plain = error_of_tucker(tensor)

    print(f"trntensor  relative error {patched:.6e}")
    print(f"NumPy      relative error {plain:.6e}")
    if not abs(patched - plain) < 1e-9:
        raise SystemExit("the two errors differ")


if __name__ == "__main__":
    main()
