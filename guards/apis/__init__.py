"""The bodies that each API accepts, and how they are parsed."""
