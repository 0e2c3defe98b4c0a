"""From a family's definition to one stage of a model.

A `Family` reads a config and composes blocks. A `Blueprint` is a family at a layout, checked but without
weights, and it builds each rank's `Network`.
"""
