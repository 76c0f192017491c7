"""The network interface for gloo.

Left alone, gloo listens on whatever the host's name resolves to. On Debian and Ubuntu that is
127.0.1.1, which no other machine can reach.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist


def choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Called by all ranks. It takes the interface of the route to the master, unless one is set."""
    master, own = _route(os.environ.get("MASTER_ADDR", ""))
    store.set(f"master address/{rank}", master)
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if not master:
        # On the master its own name may lead to loopback. It is where the others find it.
        answers = (store.get(f"master address/{other}").decode() for other in range(size))
        own = _route(next(filter(None, answers), ""))[1]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name
            return


def _route(host: str) -> tuple[str, str]:
    """The address of `host` and this machine's on the way there, or nothing over loopback."""
    try:
        candidates = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        candidates = []
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # a datagram socket only looks the route up
                own = probe.getsockname()[0].partition("%")[0]
        except OSError:
            continue
        if not ipaddress.ip_address(own).is_loopback:
            return str(address[0]), own
    return "", ""
