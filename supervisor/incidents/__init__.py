"""What faults leave behind: log records, files and quarantines. Also the faults that are injected."""
