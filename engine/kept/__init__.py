"""Kept pages: the KV cache's finished pages, in memory that outlives the engine.

The supervisor owns one file in memory for each rank. It has an index for each pool, with the pages' digests
and checksums, and the pages themselves. A new engine reads the index into its prefix cache, so a replay is an
ordinary prefix hit.

The last engine may have written anywhere as it died, the index included. So a page is checked when it is
first wanted, and its checksum also covers the digest under which it is offered.

`keeper.py` decides on rank 0 what is kept. `memory.py` carries that out on every rank, through a store for
each pool: `in_place.py` on a CPU, and `host_copy.py` on a GPU.
"""
