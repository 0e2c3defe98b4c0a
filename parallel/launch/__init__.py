"""Runs functions on a set of ranks: this process, workers that it starts, or ranks launched by torchrun.

`start_ranks` chooses among the three, and gives a `Ranks` object of one of these classes:

- `InProcess` (ranks.py): the caller is the only rank.
- `Workers` (workers.py): the caller starts a fork server (fork_server.py), which forks the ranks (worker.py).
- `Launched` (launched.py): every rank runs the user's program, and the ranks watch each other (watchdog.py).

Neither importing this package nor starting workers imports torch. So the workers can import torch while the
caller does.
"""

from parallel.launch.ranks import ByRank, Rank, Ranks, Resident
from parallel.launch.start import launched_size, start_ranks
from parallel.launch.workers import Workers

__all__ = ["ByRank", "Rank", "Ranks", "Resident", "Workers", "launched_size", "start_ranks"]
