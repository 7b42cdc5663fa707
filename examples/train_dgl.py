"""DistDGL: classify the nodes of a small made-up graph, with neighbour sampling and DDP.

    python train_dgl.py --partition 2
    python -m launchlib.dgl --workspace . --ip_config ip_config.txt --part_config data/toy.json \\
        --num_trainers 1 --num_servers 1 "python train_dgl.py"

ip_config.txt lists one host address for each partition.
"""

import argparse
import os

import dgl
import torch
import torch.distributed as dist

NODES, FEATURES = 400, 4


def partition(parts):
    """Two communities. A node's own features say little of which one it is in; its neighbours' say more."""
    torch.manual_seed(0)
    labels = torch.arange(NODES) % 2
    targets = torch.arange(NODES).repeat(10)
    sources = torch.randint(NODES // 2, targets.shape) * 2 + labels[targets]
    graph = dgl.graph((sources, targets))
    graph.ndata["label"] = labels
    graph.ndata["feature"] = torch.randn(NODES, FEATURES) + labels[:, None] - 0.5
    dgl.distributed.partition_graph(graph, "toy", parts, "data", part_method="random")


def train(epochs):
    dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"])  # In a server, this never returns.
    dist.init_process_group("gloo")
    graph = dgl.distributed.DistGraph("toy")
    own = dgl.distributed.node_split(torch.ones(NODES, dtype=torch.bool), graph.get_partition_book())
    loader = dgl.dataloading.DistNodeDataLoader(
        graph, own, dgl.dataloading.NeighborSampler([10]), batch_size=50, shuffle=True
    )
    model = torch.nn.parallel.DistributedDataParallel(dgl.nn.SAGEConv(FEATURES, 2, "mean"))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(epochs):
        correct = torch.zeros(())
        for inputs, seeds, (block,) in loader:
            scores, labels = model(block, graph.ndata["feature"][inputs]), graph.ndata["label"][seeds]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            correct += (scores.argmax(1) == labels).sum()
    dist.all_reduce(correct)
    print(f"trainer {dist.get_rank()} of {dist.get_world_size()}: accuracy {correct / NODES:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--partition", type=int, metavar="HOSTS", help="write the graph to data/, and exit")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    if args.partition:
        partition(args.partition)
    else:
        train(args.epochs)
