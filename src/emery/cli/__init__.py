"""The `emery` command: one module for each subcommand."""
