"""The `selfright` command, which wires the other parts together."""
