"""Run a model on two engines, or two models on one, and find where their values diverge."""
