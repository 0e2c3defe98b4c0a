"""The calls that turn records into training samples."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zoo.client.handle import Handle
from zoo.data.labels.labeller import label_records
from zoo.data.labels.marked_text import marked_text


class TrainingData(Handle):
    def samples(
        self,
        records: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
        *,
        names: Sequence[str] | None = None,
        grouped: bool = False,
        ignore: Iterable[str] = (),
    ) -> list[Any]:
        """Records, or a JSON file of them, as samples for `forward_backward`. See docs/training-data.md.

        A record may give several samples; if `grouped`, each gives a list. Messages call them by `names`.
        A part that cannot be learnt, such as an image, is refused unless `ignore` names it.
        From now on a trainable model stops at the token that the samples end their answers with.
        """
        self._require_task("samples", "generate")
        generation = self._loaded.generation
        labelled = label_records(
            records,
            names=names,
            ignore=ignore,
            prompt_reader=self._reader,
            blueprint=self._loaded.blueprint,
            eos_token_id=generation.get("eos_token_id"),
            progress=self._progress,
        )
        if labelled.eos_token_id is not None and self._loaded.options.trainable:
            generation["eos_token_id"] = labelled.eos_token_id
        return labelled.groups if grouped else labelled.samples

    def marked_text(self, sample: Mapping[str, Any]) -> str:
        """A sample's text, special tokens included, with what is learnt between ⟦ and ⟧."""
        return marked_text(sample, self._reader)
