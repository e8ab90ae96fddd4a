"""Find a node's network address, its RDMA devices and their QoS settings."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import socket
import struct
from pathlib import Path

from slurm_bench.common import shell
from slurm_bench.contract.agents import NodeFabric
from slurm_bench.contract.plan import FabricPlan

LOOPBACK: tuple[str | None, str | None] = (None, "127.0.0.1")
"""The interface and the address of a node that is reached only from itself."""
_SIOCGIFADDR = 0x8915


def _default_interface() -> str | None:
    """Return the interface of the default route that has the lowest metric."""
    with contextlib.suppress(OSError):
        routes = [row.split() for row in Path("/proc/net/route").read_text().splitlines()[1:]]
        defaults = sorted((int(route[6]), route[0]) for route in routes if route[1] == route[7] == "00000000")
        return defaults[0][1] if defaults else None
    return None


def _interface_address(interface: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()[:15]))[20:24])
    return None


def choose_interface(configured: str | None) -> tuple[str | None, str | None]:
    """Return the interface for traffic between nodes, and this node's address on it.

    The interface is `configured`, if the cluster file names one. Otherwise it is the first of these that has an
    address: the default route's, the one that the host name resolves to, and any other but loopback.
    """
    interface = configured or _default_interface()
    if interface and ((address := _interface_address(interface)) or configured):
        return interface, address
    host_address = None
    with contextlib.suppress(OSError):
        host_address = socket.gethostbyname(socket.gethostname())
    addresses = {name: _interface_address(name) for _, name in socket.if_nameindex()}
    external = [(name, address) for name, address in addresses.items() if address and not address.startswith("127.")]
    return next((pair for pair in external if pair[1] == host_address), external[0] if external else LOOPBACK)


def active_devices(devinfo: str) -> list[str]:
    """Return the devices in `ibv_devinfo`'s output that have an active port."""
    return [block.split()[0] for block in devinfo.split("hca_id:")[1:] if "PORT_ACTIVE" in block]


def lossless_qos(qos: str) -> tuple[int | None, int | None]:
    """Return the traffic class and service level of the no-drop priority in the output of `nicctl show qos`."""
    priority = re.search(r"PFC no-drop priorities\s*:\s*(\d+)", qos)
    dscp = priority and re.search(rf"^\s*DSCP\s*:\s*(\d+)\b.*\s{priority[1]},?\s*$", qos, re.MULTILINE)
    return (4 * int(dscp[1]), int(priority[1])) if priority and dscp else (None, None)


def _find_rdma_devices() -> list[str]:
    """Return the RDMA devices that have an active port. They are read from sysfs if `ibv_devinfo` is missing."""
    listing = shell.run(["ibv_devinfo"])
    if listing.code != 127:
        return active_devices(listing.out)
    states = sorted(Path("/sys/class/infiniband").glob("*/ports/*/state"))
    return [state.parents[2].name for state in states if state.read_text().startswith("4:")]


def _query_qos() -> tuple[int | None, int | None]:
    """Return the lossless traffic class and service level. Retry with sudo, as many sites let only root query NICs."""
    command = ["nicctl", "show", "qos"]
    qos = lossless_qos(shell.run(command).out)
    if None in qos and shutil.which("nicctl", path=f"{os.environ.get('PATH', '')}:/usr/local/sbin:/usr/sbin:/sbin"):
        qos = lossless_qos(shell.run(["sudo", "-n", *command]).out)
    return qos


def discover_fabric(interface: str | None, plan: FabricPlan | None) -> NodeFabric:
    """Return the cluster file's fabric settings, with the missing ones read from this node."""
    if plan is None:
        return NodeFabric(interface)
    devices, traffic_class, service_level = plan.devices, plan.traffic_class, plan.service_level
    if plan.check and not devices:
        devices = _find_rdma_devices()
    if plan.check and plan.needs_class and devices and None in (traffic_class, service_level):
        found_class, found_level = _query_qos()
        traffic_class = found_class if traffic_class is None else traffic_class
        service_level = found_level if service_level is None else service_level
    return NodeFabric(interface, ",".join(dict.fromkeys(devices)), traffic_class, service_level)
