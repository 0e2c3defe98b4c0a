"""Runs a script as one host's ranks: `python forked.py HOST RANKS_PER_HOST SCRIPT ...`.

The ranks get torchrun's environment variables. Unlike torchrun's, they are forked after the slow imports.
"""

import multiprocessing
import os
import runpy
import sys
from importlib import import_module

IMPORTS = ["zoo.api.load", "torch.distributed.pipelining", "transformers.models.auto.configuration_auto"]


def run_rank(script, rank, local_rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank))
    runpy.run_path(script, run_name="__main__")


def main():
    host = int(sys.argv[1])
    ranks_per_host = int(sys.argv[2])
    script = sys.argv[3]
    del sys.argv[:3]  # the script sees only its own name and arguments
    for module in IMPORTS:
        import_module(module)
    context = multiprocessing.get_context("fork")
    processes = []
    for local_rank in range(ranks_per_host):
        rank = host * ranks_per_host + local_rank
        processes.append(context.Process(target=run_rank, args=(script, rank, local_rank)))
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
