"""The calls that turn records into training samples."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo.client.handle import Handle
from zoo.data.labels.labeller import Labeller, marked_text, stop_list
from zoo.data.records.omissions import checked_names
from zoo.data.records.record import read_records
from zoo.data.samples import SampleReader
from zoo.text.prompts import namer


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
        if isinstance(records, str | os.PathLike):
            stored = read_records(Path(records).expanduser())
            names, records = names or list(stored), stored.values()
        if isinstance(records, bytes | Mapping) or not isinstance(records, Iterable):
            raise ValueError(f"records must be a list of dicts, or a file, not {records!r:.80}")
        records, reader, generation = list(records), self._reader, self._loaded.generation
        name = namer(names, len(records), "record")
        stored_stops = stop_list(generation.get("eos_token_id"))
        stops = [*stored_stops, *(reader.tokenizer.stop_ids if reader.has_tokenizer else ())]
        sample_reader = SampleReader(reader, self._loaded.blueprint, labelled=True)
        labeller = Labeller(reader, sample_reader, stops, checked_names(ignore, records))
        groups = []
        with self._progress("Records", len(records)) as report:
            for index, record in enumerate(records):
                groups.append(labeller.samples(record, name(index)))
                report(index + 1)
        if labeller.taught_stops and self._loaded.options.trainable:
            generation["eos_token_id"] = [*stored_stops, *sorted(labeller.taught_stops)]
        return groups if grouped else [sample for group in groups for sample in group]

    def marked_text(self, sample: Mapping[str, Any]) -> str:
        """A sample's text, special tokens included, with what is learnt between ⟦ and ⟧."""
        if not isinstance(sample, Mapping) or not {"input_ids", "labels"} <= sample.keys():
            raise ValueError(f"sample must be a dict with input_ids and labels, not {sample!r:.80}")
        return marked_text(sample, self._reader)
