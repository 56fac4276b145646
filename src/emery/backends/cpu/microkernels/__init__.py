"""The GEMM microkernels: the register-tiled inner loops that the kernels call."""
