"""The kernel language, and the way from it through LLVM and the code cache to machine code."""
