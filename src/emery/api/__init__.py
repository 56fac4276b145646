"""The public interface: thin faces over the one engine. `emery` exports what is public."""
