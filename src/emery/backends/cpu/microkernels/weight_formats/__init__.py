"""The formats in which the GEMM microkernel reads weights, one class for each."""
