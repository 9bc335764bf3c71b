"""Rules that recognise our ops in the ways that models spell them. Each stands under `@lift`.

`norms` turns both `npu_rms_norm(x, w)` and `w * x * rsqrt(mean(x ** 2) + eps)` into `rms_norm(x, w)`, so
that later rules need one pattern. The new node keeps the originals. They go back if the device has no kernel,
so lifting never makes a graph slower.
"""
