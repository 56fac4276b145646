"""Other projects' APIs, implemented on Emery."""
