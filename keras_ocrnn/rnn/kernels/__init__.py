"""The CPU kernels of `OrthogonalCell`, compiled by Numba."""
