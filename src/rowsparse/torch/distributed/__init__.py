"""The public tools for training on several ranks: data parallelism, sharding and sparse sums.

They use only collectives that both gloo and NCCL offer.
"""

from rowsparse import exports as _exports
from rowsparse.torch.distributed.parallel import DistributedDataParallel
from rowsparse.torch.distributed.reduction import all_reduce
from rowsparse.torch.distributed.sharding import ShardedEmbedding, ShardedEmbeddingBag, shard

__all__ = [
    "DistributedDataParallel",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "all_reduce",
    "shard",
]

_exports.export(__name__, __all__)
