"""The steps of a load that depend on whether one program opens the checkpoint, or each rank's own does."""

from contextlib import AbstractContextManager, nullcontext

from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.reader import TensorReader
from zoo.checkpoint.tensors import SaveOnlyTensors
from zoo.client.hosts.callers import Callers
from zoo.client.hosts.shared_reader import SharedReader
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint


class Opening:
    """One program opens the checkpoint for all ranks, which leaves these steps nothing to do."""

    def together(self) -> AbstractContextManager:
        """A block whose failure in one program is a failure in all."""
        return nullcontext()

    def begin(self, checkpoint: Checkpoint) -> None:
        """Comes before any tensor is looked at."""

    def open_shards(self, blueprint: Blueprint, options: RankOptions, draft: Blueprint | None) -> None:
        """Comes once the cut is known."""

    def may_sample(self, blueprint: Blueprint) -> bool:
        """Whether this program opens tensors for a rank that samples, which is where a draft model runs."""
        return True

    def finish(self, blueprint: Blueprint, save_only: SaveOnlyTensors) -> SaveOnlyTensors:
        """Returns the part of `save_only` that this program gives to a rank to keep."""
        return save_only


class SharedOpening(Opening):
    """The program of each launched rank opens that rank's shards."""

    def __init__(self, callers: Callers) -> None:
        self._callers = callers

    def together(self) -> AbstractContextManager:
        return self._callers.together()

    def begin(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._reader = SharedReader(checkpoint, self._callers)
        checkpoint.reader = self._reader

    def open_shards(self, blueprint: Blueprint, options: RankOptions, draft: Blueprint | None) -> None:
        draft_layers = draft if options.draft == "mtp" and self.may_sample(blueprint) else None
        # Trained weights must never wait for a download to be saved, and an adapter is checked against all
        # of its base.
        needs_all = bool(options.trainable or blueprint.lora or self._checkpoint.adapter)
        self._reader.open(blueprint, draft_layers, needs_all)

    def may_sample(self, blueprint: Blueprint) -> bool:
        layout = blueprint.layout
        place = layout.coordinates(self._callers.rank)
        return place.tp == 0 and place.pp == layout.pp - 1

    def finish(self, blueprint: Blueprint, save_only: SaveOnlyTensors) -> SaveOnlyTensors:
        kept = self._reader.kept_part(save_only, blueprint)
        # The model keeps its checkpoint, which must not keep the ranks alive through the reader.
        source = self._reader.source
        self._checkpoint.reader = TensorReader(lambda: source)
        return kept
