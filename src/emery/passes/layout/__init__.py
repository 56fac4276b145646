"""Passes that convert the layout to NHWC and hoist operators above views."""
