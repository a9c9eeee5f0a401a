"""The KV pool's reserved pages."""

NULL_PAGE = 0
CANARY_PAGE = 1
FIRST_JOB_PAGE = 2
