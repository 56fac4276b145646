"""Generators of an exported library's own code: everything between the C caller and the executor.

Nothing here runs when the library does: each function emits code, or builds a routine. `functions`
assembles them, and is the place to start reading.

A context is the C caller's handle to a loaded model. It is an array of 64-bit words that holds the
arena, the step table and any state. A fork of a context is a copy that shares its weights and its
thread pool, and has nothing to do with the system call.
"""
