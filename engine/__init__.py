"""The process that turns jobs into tokens. `main.py` starts it, and `loop.py` runs its steps.

A step is `Scheduler.schedule`, then `Runner.run`, then `Scheduler.update`.
"""
