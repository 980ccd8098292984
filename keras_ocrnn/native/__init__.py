"""What the tuned CPU kernels are made of. `simd` and `matmul` load Numba; the rest does not."""
