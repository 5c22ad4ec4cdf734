"""Trains, grows, saves and resumes a table that needs four times the memory that is allowed."""

import gc
import re
import resource
import sys
from pathlib import Path

import torch

import rowsparse.torch as rst

ALLOWED, WIDTH, BATCH = 96 << 20, 512, 1024


def build():
    table = rst.DynamicEmbedding(WIDTH, folder=FOLDER / "rows")
    return table, rst.optim.AdamW(table.parameters())


def train(table, optimizer, keys):
    for batch in keys.split(BATCH):
        optimizer.zero_grad()
        table(batch).sum().backward()
        optimizer.step()


def run(count):
    keys, first = torch.arange(count) * (2**40 + 1), build()
    train(*first, keys)
    rst.save_checkpoint(FOLDER / "saved", *first)
    rst.load_checkpoint(FOLDER / "saved", *(second := build()))
    for table, optimizer in (first, second):
        train(table, optimizer, torch.cat([keys[::50], torch.arange(1, 99)]))
    assert len(second[0].keys()) == count + 98
    torch.testing.assert_close(first[0](keys[::333]), second[0](keys[::333]))


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    run(3 * BATCH)  # which loads the code and starts the threads
    gc.collect()
    in_use = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + ALLOWED, resource.RLIM_INFINITY))
    run(4 * ALLOWED // (3 * 4 * WIDTH))
