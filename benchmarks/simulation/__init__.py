"""Runs one GPU rank of a training job of any size in this process, and counts its memory and its traffic.

The rank is zoo's own runtime, with FSDP2, the NCCL communicators and the Python side of the Triton kernels.
Only what lies beneath them is replaced:

    tensors.py, operations.py   A GPU's tensor is a meta tensor that says it is on `cuda`.
    values.py                   Indices and counts are still computed, since the step reads some of them.
    gpu.py                      `torch.cuda` describes an H100, and no kernel is launched.
    peers.py                    The other ranks are torch's fake process group.
    ledger.py                   Every storage is counted for as long as it lives.

Nothing here uses the planner's estimates, so that the two can be compared.
"""

from benchmarks.simulation.rank import SimulatedRank, Step, simulate

__all__ = ["SimulatedRank", "Step", "simulate"]
