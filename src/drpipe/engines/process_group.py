"""torch's process group among Ray Train's workers, with sockets on the Ray node's address only.

Ray Train's `TorchConfig` would listen on every interface, and let Gloo and NCCL choose theirs."""

import ipaddress
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import psutil
import ray
from ray import train
from ray.train.collective import broadcast_from_rank_zero
from torch import distributed

# Covers a peer that loads its crops or uploads a checkpoint. Ray detects a dead peer much sooner.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def _select_interface(address: str) -> None:
    """A cluster's own choice of interface, such as an InfiniBand one, is kept."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            for variable, value in ("GLOO_SOCKET_IFNAME", name), ("NCCL_SOCKET_IFNAME", f"={name}"):
                if ipaddress.ip_address(address).is_loopback or variable not in os.environ:
                    os.environ[variable] = value


def _create_store(address: str, rank: int, worker_count: int) -> distributed.Store:
    """The key-value store through which the workers exchange their addresses."""
    if ipaddress.ip_address(address).is_loopback:  # TCPStore would send reverse DNS queries
        path = broadcast_from_rank_zero(str(Path.cwd() / uuid.uuid4().hex))
        return distributed.FileStore(path, worker_count)
    if rank:
        host, port = broadcast_from_rank_zero(None)
        return distributed.TCPStore(host, port, worker_count)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    _, port = broadcast_from_rank_zero(listener.getsockname()[:2])
    return distributed.TCPStore(
        address, port, worker_count, is_master=True, master_listen_fd=listener.detach()
    )


@contextmanager
def join_process_group(uses_gpu: bool) -> Iterator[int]:
    """Yields this worker's rank."""
    context, address = train.get_context(), ray.util.get_node_ip_address()
    rank, worker_count = context.get_world_rank(), context.get_world_size()
    if worker_count == 1:
        yield rank
        return
    _select_interface(address)
    distributed.init_process_group(
        "nccl" if uses_gpu else "gloo",
        store=_create_store(address, rank, worker_count),
        rank=rank,
        world_size=worker_count,
        timeout=COLLECTIVE_TIMEOUT,
    )
    yield rank
    distributed.barrier()  # closing the connections earlier would fail a peer's last operation
    distributed.destroy_process_group()
