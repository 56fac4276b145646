"""Front ends: each imports one file format into the IR and hides that format's quirks."""
