"""The embedded language that kernels are written in, its LLVM compiler, and the code cache."""
