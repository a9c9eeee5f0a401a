"""The store of responses and of evidence against requests: SQLite, in memory or in --state-dir."""
