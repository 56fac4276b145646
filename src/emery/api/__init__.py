"""The public classes, as thin wrappers of the compiler's driver. `emery` exports them."""
