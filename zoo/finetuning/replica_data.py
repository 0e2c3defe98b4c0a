"""The part of a data file that one replica works on, from its records to its checked samples."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from zoo.api.model import Model
from zoo.data.files.json_records import RecordFile
from zoo.finetuning.objectives import Objective, Share
from zoo.finetuning.programs import Programs
from zoo.text.stop_texts import stop_list


class ReplicaData:
    """This replica's `shares` of the `batches`, which list records of `file`, and the `objective` on them.

    The replicas also divide the records that no batch has, so that a bad one is refused at every layout.
    """

    def __init__(
        self,
        file: RecordFile,
        batches: Iterable[Sequence[int]],
        make_objective: Callable[[Mapping[str, Any]], Objective],
        programs: Programs,
    ) -> None:
        self.shares: list[Share] = []
        self._programs = programs
        unused = set(range(len(file)))
        names: dict[int, str] = {}  # of the records that this replica uses
        for batch in batches:
            unused.difference_update(batch)
            indices = programs.share_of(batch, file.sizes)
            self.shares.append(
                Share([names.setdefault(index, file.name(index)) for index in indices], len(batch))
            )
        self._used_names = set(names.values())

        indices = sorted([*names, *programs.share_of(sorted(unused), file.sizes)])
        with programs.together():
            self.objective = make_objective(dict(file.read(indices)))

        # How answers end is probed at the first conversation, which must be the same one at every layout.
        place = self.objective.first_conversation()
        local_first = len(file) if place is None else indices[place]
        first = programs.merged(local_first, min)
        if first < local_first:
            [(name, record)] = file.read([first])
            self.objective.probe_with(name, record)

    def prepare(self, model: Model) -> None:
        """Tokenise and check the records. The model then stops at what any replica's answers end with."""
        generation = model.generation_fields
        old_stop_ids = stop_list(generation.get("eos_token_id"))
        with self._programs.together():
            self.objective.tokenize(model)
            self.objective.check_samples(model, self._used_names)
        local_stop_ids = set(stop_list(generation.get("eos_token_id"))).difference(old_stop_ids)
        if new_stop_ids := self._programs.merged(local_stop_ids, operator.or_):
            generation["eos_token_id"] = [*old_stop_ids, *sorted(new_stop_ids)]
