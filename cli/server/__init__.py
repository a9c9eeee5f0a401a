"""What `selfright serve` sets up around the gateway: its port, its log and its hosts."""
