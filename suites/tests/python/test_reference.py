import pytest
import torch
from implementations import attend

import shardcheck


def test_attention_takes_sizes_from_the_tensors():
    q, k, v = torch.randn(2, 5, 6, 8), torch.randn(2, 7, 3, 8), torch.randn(2, 7, 3, 4)
    mask, dout = torch.rand(5, 7) > 0.2, torch.randn(2, 5, 6, 4)
    fp64_inputs = [t.double().requires_grad_() for t in (q, k, v)]
    expected = attend(*fp64_inputs, mask)
    result = shardcheck.attention({"attn_mask": mask}, q, k, v, dout)
    torch.testing.assert_close(result.out, expected)
    expected_gradients = torch.autograd.grad(expected, fp64_inputs, dout.double())
    torch.testing.assert_close(result[2:5], expected_gradients)
    assert result.lse.shape == (2, 6, 5) and shardcheck.attention({}, q, k, v).dq is None


@pytest.mark.parametrize("case", [{"heads": 3}, {"seq_lens": [9]}, {"layout": "thd"}])
def test_attention_rejects_case_that_mismatches_tensors(case):
    q = torch.randn(1, 5, 2, 8)
    with pytest.raises(ValueError):
        shardcheck.attention(case, q, q, q)


def test_rope_rotates_and_pack_removes_padding():
    x = torch.tensor([1.0, 0.0]).expand(2, 3, 1, 2)
    rotated = shardcheck.apply_rope(x, torch.arange(3), {"pairing": "half"})
    torch.testing.assert_close(rotated[0, :, 0, 1], torch.arange(3.0).double().sin())
    packed = shardcheck.pack(rotated, [3, 1])
    assert packed.equal(torch.cat([rotated[0], rotated[1, :1]]))
    assert not shardcheck.unpack(packed, [3, 1])[1, 1:].any()


def test_zigzag_shards_reassemble_to_global_tensor():
    maps = shardcheck.index_maps("zigzag", 7, 2)
    assert [index.tolist() for index in maps] == [[0, 1, 6, -1], [2, 3, 4, 5]]
    global_tensor = torch.randn(2, 7)
    shards = [shardcheck.take_rows(global_tensor, 1, index) for index in maps]
    assert shardcheck.gather_rows(shards, 1, maps, 7).equal(global_tensor)
