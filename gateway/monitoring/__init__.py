"""Prometheus metrics, and the phases of a request that they and the log report."""
