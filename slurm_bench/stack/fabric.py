"""The variables that tie a process to its node's network. The node fills in what it finds."""

DEVICES = "<<fabric:devices>>"
SOCKETS = {"NCCL_SOCKET_IFNAME": "<<fabric:interface>>", "GLOO_SOCKET_IFNAME": "<<fabric:interface>>"}
MORI = {
    **SOCKETS,
    "NCCL_IB_HCA": DEVICES,
    "MORI_RDMA_TC": "<<fabric:traffic_class>>",
    "MORI_IO_TC": "<<fabric:traffic_class>>",
    "MORI_RDMA_SL": "<<fabric:service_level>>",
    "MORI_IO_SL": "<<fabric:service_level>>",
    "MORI_SHMEM_MODE": "ISOLATION",
}
