"""Partitions and placements, which assign elements to ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardcheck import _core
from shardcheck._serialization import Mesh, to_json


def index_maps(partition: str, length: int, ranks: int) -> list[Tensor]:
    """Partitions an axis across ranks.

    Args:
        partition: "balanced", "chunk", "padded", "zigzag" or "striped".
        length: The global size of the axis.
        ranks: The world size.

    Returns:
        For each rank, 1-D int64: the global index of each local token, or -1 for shard padding.

    Raises:
        ValueError: If an argument is invalid.
    """
    maps = _core.index_maps(partition, length, ranks)
    return [torch.tensor(indices, dtype=torch.int64) for indices in maps]


def take_rows(whole: Tensor, axis: int, index: Tensor, fill: float = 0) -> Tensor:
    """Extracts one rank's shard of a tensor.

    Args:
        whole: The global tensor.
        axis: The sharded dimension.
        index: The rank's index map, from `index_maps`.
        fill: The value of shard padding.

    Returns:
        The shard, of size `len(index)` along `axis`.

    Raises:
        ValueError: If `index` is out of range.
    """
    return _core.take_rows(whole, axis, index.tolist(), fill)


def gather_rows(
    shards: Sequence[Tensor], axis: int, indices: Sequence[Tensor], length: int
) -> Tensor:
    """Reassembles a global tensor from its shards.

    Args:
        shards: One tensor for each rank.
        axis: The sharded dimension.
        indices: One index map for each rank, from `index_maps`.
        length: The global size of `axis`.

    Returns:
        The global tensor, without shard padding.

    Raises:
        ValueError: If `shards` and `indices` do not match.
    """
    return _core.gather_rows(shards, axis, [index.tolist() for index in indices], length)


@dataclass(frozen=True)
class Sharding:
    """The placement of a tensor of global `shape` on `mesh`.

    `placement` is such as "replicate", "partial", "shard(1)", "shard(0,chunk,outer=3)" or
    "context:shard(0)+tensor:partial".
    """

    shape: Sequence[int]
    placement: str
    mesh: Mesh

    def __post_init__(self) -> None:
        self._to_core()

    def shard(self, whole: Tensor, rank: int, fill: float = 0) -> Tensor:
        """Extracts one rank's local tensor.

        Args:
            whole: The global tensor.
            rank: The mesh rank.
            fill: The value of shard padding.

        Returns:
            The tensor that `rank` owns.

        Raises:
            ValueError: If `whole` does not have `self.shape`, or `rank` is out of range.
        """
        return self._to_core().shard(whole, rank, fill)

    def reassemble(self, shards: Sequence[Tensor]) -> Tensor:
        """Reassembles the global tensor.

        Args:
            shards: One local tensor for each rank.

        Returns:
            A tensor of `self.shape`.

        Raises:
            ValueError: If the number or shapes of `shards` do not match the placement.
        """
        return self._to_core().reassemble(shards)

    def reshape(self, shape: Sequence[int]) -> "Sharding":
        """Propagates the placement through a reshape of each rank's local tensor.

        Args:
            shape: The new global shape. One size may be -1.

        Returns:
            The sharding of the reshaped tensor.

        Raises:
            ValueError: If the reshape needs communication. The message gives the reason.
        """
        placement, reason, new_shape = self._to_core().reshape(shape)
        if placement is None:
            raise ValueError(reason)
        return Sharding(tuple(new_shape), placement, self.mesh)

    def _to_core(self) -> _core.Sharding:
        return _core.Sharding(self.shape, self.placement, to_json({"mesh": self.mesh}))
