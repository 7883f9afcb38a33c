import torch
import torch.distributed as dist

import shardcheck


def my_attention(x):
    def gather_kv(shard):  # [batch, seq_len, heads, head_dim]
        shards = [torch.empty_like(shard) for _ in range(x.group.size())]
        dist.all_gather(shards, shard, group=x.group)
        return torch.cat(shards, 1)[:, : x.max_seqlen_kv].transpose(1, 2)

    q, k, v = x.q.transpose(1, 2), gather_kv(x.k), gather_kv(x.v)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def test_my_attention():
    report = shardcheck.check(my_attention, contract={"partition": "padded"})
    assert report.ok, str(report)
