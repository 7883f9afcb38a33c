"""`pytest examples/python` runs a sweep as one test for each mesh, and a test for each case."""

from sharded_attention import ring, ulysses

import shardcheck

test_ulysses = shardcheck.suite(ulysses)
test_ring = shardcheck.suite(ring, ["seq_lens=13 mesh=4", "seq_lens=2 mesh=3 dtype=fp32"])
