"""A node's address, and its RDMA devices and QoS."""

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
_SIOCGIFADDR = 0x8915


def default_interface() -> str | None:
    with contextlib.suppress(OSError):
        routes = [row.split() for row in Path("/proc/net/route").read_text().splitlines()[1:]]
        defaults = sorted((int(route[6]), route[0]) for route in routes if route[1] == route[7] == "00000000")
        return defaults[0][1] if defaults else None
    return None


def interface_address(interface: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()[:15]))[20:24])
    return None


def locate(wanted: str | None) -> tuple[str | None, str | None]:
    """The interface between nodes, and this node's address on it."""
    interface = wanted or default_interface()
    if interface and ((address := interface_address(interface)) or wanted):
        return interface, address
    named = None
    with contextlib.suppress(OSError):
        named = socket.gethostbyname(socket.gethostname())
    addresses = {name: interface_address(name) for _, name in socket.if_nameindex()}
    outward = [(name, address) for name, address in addresses.items() if address and not address.startswith("127.")]
    return next((pair for pair in outward if pair[1] == named), outward[0] if outward else LOOPBACK)


def active_devices(devinfo: str) -> list[str]:
    """The devices in `ibv_devinfo`'s output that have an active port."""
    return [block.split()[0] for block in devinfo.split("hca_id:")[1:] if "PORT_ACTIVE" in block]


def lossless_qos(qos: str) -> tuple[int | None, int | None]:
    """The traffic class and service level of the no-drop priority in `nicctl show qos`."""
    priority = re.search(r"PFC no-drop priorities\s*:\s*(\d+)", qos)
    dscp = priority and re.search(rf"^\s*DSCP\s*:\s*(\d+)\b.*\s{priority[1]},?\s*$", qos, re.MULTILINE)
    return (4 * int(dscp[1]), int(priority[1])) if priority and dscp else (None, None)


def _devices() -> list[str]:
    listing = shell.run(["ibv_devinfo"])
    if listing.code != 127:
        return active_devices(listing.out)
    states = sorted(Path("/sys/class/infiniband").glob("*/ports/*/state"))
    return [state.parents[2].name for state in states if state.read_text().startswith("4:")]


def _ask_for_qos() -> tuple[int | None, int | None]:
    """On many sites only root may ask the NICs."""
    command = ["nicctl", "show", "qos"]
    found = lossless_qos(shell.run(command).out)
    if None in found and shutil.which("nicctl", path=f"{os.environ.get('PATH', '')}:/usr/local/sbin:/usr/sbin:/sbin"):
        found = lossless_qos(shell.run(["sudo", "-n", *command]).out)
    return found


def discover(interface: str | None, given: FabricPlan | None) -> NodeFabric:
    """The cluster file's fabric, with what it leaves out read from this node."""
    if given is None:
        return NodeFabric(interface)
    devices, traffic_class, service_level = given.devices, given.traffic_class, given.service_level
    if given.check and not devices:
        devices = _devices()
    if given.check and given.needs_class and devices and None in (traffic_class, service_level):
        found_class, found_level = _ask_for_qos()
        traffic_class = found_class if traffic_class is None else traffic_class
        service_level = found_level if service_level is None else service_level
    return NodeFabric(interface, ",".join(dict.fromkeys(devices)), traffic_class, service_level)
