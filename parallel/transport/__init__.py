"""The communicators: shared memory within a host, TCP and Gloo between hosts, and NCCL between GPUs.

transport.py chooses among them. host.py has those for CPU tensors, which stand on links.py and sockets.py for
point-to-point traffic, and on segment.py and the C files for shared memory. cuda.py has those for GPUs.
messages.py turns Python values into records. Between hosts they are data (data.py), or signed (signing.py).
"""
