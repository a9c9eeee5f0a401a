"""What a replica's next engine may take over from the time before it."""

from enum import IntEnum


class Trust(IntEnum):
    NOTHING = 0  # the device may be at fault, so the engine must pass its canary now
    STANDBY = 1  # the kept pages may be at fault
    STANDBY_AND_PAGES = 2
