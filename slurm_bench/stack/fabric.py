"""These environment variables bind a process to its node's network. The node fills in their placeholders."""

from slurm_bench.contract.placeholders import DEVICES, INTERFACE, SERVICE_LEVEL, TRAFFIC_CLASS

SOCKETS = {"NCCL_SOCKET_IFNAME": INTERFACE, "GLOO_SOCKET_IFNAME": INTERFACE}
MORI = {
    **SOCKETS,
    "NCCL_IB_HCA": DEVICES,
    "MORI_SOCKET_IFNAME": INTERFACE,
    "MORI_RDMA_DEVICES": DEVICES,
    "MORI_RDMA_TC": TRAFFIC_CLASS,
    "MORI_IO_TC": TRAFFIC_CLASS,
    "MORI_RDMA_SL": SERVICE_LEVEL,
    "MORI_IO_SL": SERVICE_LEVEL,
    "MORI_SHMEM_MODE": "ISOLATION",
}
