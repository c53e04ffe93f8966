"""Fused cells on a CPU. Importing any module here loads Numba."""
