"""From a graph to steps: kernel choice, views, schedule and arena."""

from emery.plan.planner import plan_native, plan_reference

__all__ = ["plan_native", "plan_reference"]
