"""The communicators: shared memory within a host, Gloo between hosts, and NCCL between GPUs."""
