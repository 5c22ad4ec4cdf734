"""One sharded table, one replicated table and a dense layer, on made-up data.

torchrun --standalone --nproc-per-node=2 examples/distributed.py CHECKPOINT_FOLDER
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import rowsparse.torch as rst


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = rst.distributed.ShardedEmbeddingBag(1_000_000, 16)
        self.countries = rst.Embedding(200, 16)
        self.top = nn.Linear(16, 1)

    def forward(self, items, countries):
        return self.top(self.items(items) + self.countries(countries))[:, 0]


dist.init_process_group("gloo")
model = rst.distributed.DistributedDataParallel(Model())
optimizer = rst.optim.AdamW(model.parameters(), lr=0.03)
torch.manual_seed(dist.get_rank())
for step in range(101):
    items, countries = torch.randint(1_000_000, (256, 10)), torch.randint(200, (256,))
    optimizer.zero_grad()
    loss = (model(items, countries) - countries.sin()).square().mean()
    loss.backward()
    rst.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % 20 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
rst.save_checkpoint(sys.argv[1], model, optimizer)
dist.barrier()  # gloo's threads abort the process if it exits while they free the last tensors
dist.destroy_process_group()
