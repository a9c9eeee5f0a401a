"""What operators see: metrics, /status and the status page."""
