"""What sequences keep between steps: pages of keys and values, and recurrent state.

The scheduler's side (`manager`, `pages`, `recurrent`, `pool`) decides which sequence holds what. Each rank's
side (`storage`, `tables`) has the memory and the page tables.
"""
