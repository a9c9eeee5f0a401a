"""Where a replica's engines run: this machine, or a Ray node. `base.py` has the interface."""
