"""Context parallelism: attention over sequences that are split between the ranks of a group."""

from anyattn.distributed.layout import gather, shard
from anyattn.distributed.parallel import attention

__all__ = ["attention", "gather", "shard"]
