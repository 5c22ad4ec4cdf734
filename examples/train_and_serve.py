"""Predicts late flights from raw keys, in the order that they left: a whole job in one command.

Two ranks train sharded tables, and publish them as int8 as they go. Halfway they save a checkpoint
and end, and new ranks resume from it. Meanwhile this process serves each version, and answers for
flights that have not been trained on. Its AUC is printed beside the trainer's for the same flights.
"""

import argparse
import contextlib
import os
import queue
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from sklearn.metrics import roc_auc_score
from torch import nn

import rowsparse.torch as rst

FLIGHTS = Path(__file__).with_name("nycflights13.csv.gz")
FEATURES = ["date", "date origin hour", "date dest", "hour", "carrier", "flight", "tailnum"]
WIDTH, BATCH, PERIOD, ASKED = 8, 128, 8192, 256  # The last three are numbers of flights.
KEPT = 100  # versions, so that the server finds each one however far it falls behind


def read_flights(count):
    """Return a 64-bit hash of each feature of each flight, and whether the flight was late."""
    flights = pd.read_csv(FLIGHTS).sort_values(["date", "hour"], kind="stable")[:count]
    hashes = [pd.util.hash_pandas_object(flights[x.split()], index=False) for x in FEATURES]
    keys = torch.stack([torch.tensor(x.to_numpy().view("int64")) for x in hashes], 1)
    return keys, torch.tensor((flights["arr_delay"] > 15).to_numpy("float32"))


def build_model():
    torch.manual_seed(0)
    tables = {x: rst.DynamicEmbedding(WIDTH, capacity=4000, std=0) for x in FEATURES}
    top = nn.Linear(len(tables) * WIDTH, 1)
    return nn.Sequential(rst.EmbeddingCollection(tables), top, nn.Flatten(0))


def train(rank, ranks, stop, keys, late, folder, news):
    """Train up to the flight `stop`, from where the checkpoint says. Every rank runs this."""
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"rendezvous-{stop}"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    model = rst.distributed.DistributedDataParallel(rst.distributed.shard(build_model()))
    optimizer = rst.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=1e-5)
    done = 0
    if (folder / "checkpoint").exists():
        done = rst.load_checkpoint(folder / "checkpoint", model, optimizer).extra["flights"]
    for first in range(done, stop, PERIOD):
        for start in range(first, first + PERIOD, BATCH):
            own = slice(start + rank, start + BATCH, ranks)
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(keys[own]), late[own]).backward()
            optimizer.step()
        version = rst.publish(model, folder / "published", dtype="int8", tolerance=0.002, keep=KEPT)
        with torch.no_grad():
            asked = slice(first + PERIOD, first + PERIOD + ASKED)
            scores = model.eval()(keys[asked])
        model.train()
        if rank == 0:
            news.put((version, asked, scores.tolist()))
    rst.save_checkpoint(folder / "checkpoint", model, optimizer, extra={"flights": stop})
    del model
    dist.destroy_process_group()


def versions(trainers, news):
    """Yield what the trainers announce, until they end. If one fails, raise its error."""
    while not (trainers.join(0) and news.empty()):
        with contextlib.suppress(queue.Empty):
            yield news.get(timeout=0.1)


def main(folder, count, all_ranks):
    (keys, late), news = read_flights(count), mp.get_context("spawn").Queue()
    periods = (len(keys) - ASKED) // PERIOD
    stops = periods // 2 * PERIOD, periods * PERIOD
    server, labels, trained, served = build_model(), [], [], []
    for stop, ranks in zip(stops, all_ranks, strict=True):
        print(f"{ranks} ranks {'resume' if labels else 'start'}")
        trainers = mp.spawn(train, (ranks, stop, keys, late, folder, news), ranks, join=False)
        for version, asked, scores in versions(trainers, news):
            rst.serve(server, folder / "published", version=version)
            with torch.no_grad():
                served += server(keys[asked]).tolist()
            labels, trained = labels + late[asked].tolist(), trained + scores
            a, b = (roc_auc_score(labels, x) for x in (trained, served))
            print(f"after {asked.start:,} flights, AUC so far: trainer {a:.4f}, server {b:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flights", type=int, help="use only the first so many")
    parser.add_argument("--resume-on", type=int, default=2, choices=[1, 2, 4], help="so many ranks")
    options = parser.parse_args()
    if options.flights is not None and options.flights < 2 * PERIOD + ASKED:
        parser.error(f"--flights must be at least {2 * PERIOD + ASKED}")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.flights, (2, options.resume_on))
