"""The benchmarks. Each is a module whose `run(quick)` checks its results and returns Markdown."""

# For those that time the host, the libraries that do the arithmetic.
HOST = {
    "machine": ("torch", "NumPy", "PySCF", "TBLIS"),
    "tccg": ("torch", "NumPy", "TBLIS"),
    "host_engine": ("torch", "NumPy"),
    "symmetry": ("torch", "NumPy"),
    "scf": ("torch", "NumPy", "PySCF"),
    "dfmp2": ("torch", "NumPy", "PySCF"),
    "dfccsd": ("torch", "NumPy", "PySCF", "TBLIS"),
    "pyscf_ccsd": ("torch", "NumPy", "PySCF", "TBLIS"),
    "pyscf_methods": ("torch", "NumPy", "PySCF", "TBLIS"),
    "decompositions": ("torch", "NumPy"),
    "overhead": ("torch", "NumPy"),
    "ccsd": ("torch", "NumPy", "PySCF", "TBLIS"),
    "capture": ("torch",),
    "precision": ("torch", "NumPy"),
    "precision_mp2": ("torch", "NumPy", "PySCF"),
    "slicing": ("torch", "NumPy"),
    "out_of_core": ("torch", "NumPy"),
    "ranks": ("torch", "NumPy"),
}
MODELLED = (
    "modelled_gemm",
    "modelled_chemistry",
    "modelled_jk",
    "modelled_ccsd",
    "modelled_triples",
    "modelled_dd",
    "modelled_capture",
    "modelled_compiling",
    "modelled_symmetry",
)
ALL = (*HOST, *MODELLED)

# Those in which torch is a peer on large tensors. NumPy and trntensor ask for huge pages themselves.
WITH_HUGE_PAGES = ("tccg", "host_engine", "capture")
