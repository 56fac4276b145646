"""Run a model on two engines, and find where their values diverge."""
