"""Generation and scoring on the ranks: the scheduler, the paged cache, the runner and the sampler.

Two kinds of slot appear throughout:

- A *sequence slot*, or just `slot`, is the number that a running sequence has. It is the sequence's row in
  the arrays of the scheduler, the runner and the sampler.
- A *state slot* holds one sequence's recurrent state, in a model that has any. A running sequence uses the
  state slot with the number of its sequence slot. Spare state slots hold snapshots.
"""
