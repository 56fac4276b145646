"""Passes that choose the memory layout and hoist operators above views."""
