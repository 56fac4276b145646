"""Front ends: each reads one file format into the IR, and keeps its quirks to itself."""
