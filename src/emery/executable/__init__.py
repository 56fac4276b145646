"""A compiled model as plain data, its file, the cache of such files, and the loader of its code."""
