"""Find a model's executables: in its saved file, in the cache, or else from the compiler.

The compiler and the front ends are imported only when they are needed.
"""
