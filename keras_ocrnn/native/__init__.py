"""What the tuned CPU kernels are made of, and the one seam between them and the backends.

A layer declares a `function.Function` and hands it to `seam.apply`. Its kernels are `operation.Operation`s, which
each module of `backends` can run. Numba loads only when a kernel is first needed.
"""
