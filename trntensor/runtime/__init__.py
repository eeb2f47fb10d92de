"""Executors: running planned steps with torch or with the NKI kernels."""
