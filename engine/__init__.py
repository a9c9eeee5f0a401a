"""The disposable process that turns jobs into tokens: schedule, run, sample, report."""
