"""`accelerate`: giving a density-fitted mean field our J and K."""

from typing import Any

from trntensor.errors import EinsumError
from trntensor.pyscf.fock import Settings
from trntensor.pyscf.require import require_pyscf


def accelerate(
    mf: Any,
    *,
    dtype: Any = "float64",
    precision: str = "fast",
    tolerance: float | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """Have trntensor build the J and K of a density-fitted PySCF mean field, and return that mean field.

    Each build runs on the backend in force at the time. With `dtype="float32"`, an SCF builds differences
    in float32 and corrects them by a few builds in float64, or in "dd" if that is the `precision`.
    `memory_limit` bounds what a build allocates, and the integrals that stay on the chip.
    """
    require_pyscf("accelerate")
    from pyscf import df, lib, scf

    from trntensor.pyscf.accelerated_df import AcceleratedDF

    if not isinstance(mf, scf.hf.SCF):
        raise EinsumError(f"accelerate takes a PySCF mean field, not {type(mf).__name__}")
    # A second-order solver holds the mean field that it solves, and may fit only its own Hessian.
    fields: list[Any] = [each for each in (mf, getattr(mf, "_scf", None)) if getattr(each, "with_df", None)]
    if not fields:
        raise EinsumError("accelerate needs a density-fitted mean field: pass mf.density_fit()")
    for field in fields:
        if type(field.with_df) not in (df.DF, AcceleratedDF) or "get_jk" in vars(field.with_df):
            kind = type(field.with_df)
            raise EinsumError(
                f"accelerate takes PySCF's molecular DF as it comes, and this mean field's with_df is a "
                f"{kind.__module__}.{kind.__name__} with a J and K of its own"
            )
    settings = Settings.read(dtype, precision, tolerance, memory_limit)
    # Each gets a new object over the same integrals, so that others which share the old one are unchanged.
    views = {id(field.with_df): lib.view(field.with_df, AcceleratedDF) for field in fields}
    for field in fields:
        field.with_df = views[id(field.with_df)].configured(settings)
    return mf
