"""The plan's data types, shared by the backends that make a plan and the runtime that runs it."""
