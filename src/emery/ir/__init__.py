"""The graph that every format is read into and every pass rewrites."""
