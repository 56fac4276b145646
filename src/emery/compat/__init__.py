"""Other projects' interfaces, over the one engine."""
