"""Per-step profiles: measuring them, and saving them as a trace or a page."""
