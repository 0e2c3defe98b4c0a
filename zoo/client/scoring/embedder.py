"""One vector for each prompt."""

from collections.abc import Sequence
from functools import cached_property, partial

from torch import Tensor

from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.sentence_transformers.pipeline import SentencePipeline, read_pipeline
from zoo.client.adapters import AdapterName, Adapters
from zoo.client.scoring.passes import Passes, require_finite, stack_rows
from zoo.client.scoring.texts import TextReader
from zoo.core.checks import whole_number
from zoo.definition.blueprint import Blueprint
from zoo.engine.pooling import read_pooled
from zoo.text.prompts import Prompts, namer


class Embedder:
    def __init__(
        self,
        passes: Passes,
        adapters: Adapters,
        checkpoint: Checkpoint,
        blueprint: Blueprint,
        pooling: str | None,
    ) -> None:
        self._passes = passes
        self._adapters = adapters
        self._checkpoint = checkpoint
        self._family = blueprint.family
        self._pooling = pooling
        if blueprint.task.name == "embed":
            _ = self.pipeline  # read now, so that a folder that cannot be followed is refused at load

    @cached_property
    def pipeline(self) -> SentencePipeline:
        family = self._family
        return read_pipeline(self._checkpoint.root, family.table_width, self._pooling, causal=family.causal)

    def embed(
        self,
        prompts: Prompts,
        *,
        prompt_name: str | None,
        prefix: str | None,
        dimensions: int | None,
        truncate: bool | int | None,
        names: Sequence[str] | None,
        allow_empty: bool,
        adapter: AdapterName,
    ) -> Tensor:
        """See `Model.embed`."""
        pipeline = self.pipeline
        pooled_width = self._family.table_width * len(pipeline.pooling)
        if dimensions is not None:
            full_width = pipeline.steps[-1].width if pipeline.steps else pooled_width
            whole_number("dimensions", dimensions, 1, full_width)
        reader = self._adapters.prompt_format(adapter).reader
        texts = TextReader(reader, pipeline, prompt_name=prompt_name, prefix=prefix, truncate=truncate)
        items = texts.listed(prompts)
        by_index = texts.read_by_index(items, namer(names, len(items), "prompt"), skip_blanks=allow_empty)

        pool = partial(read_pooled, pipeline.pooling, texts.unpooled_count)
        pooled = self._passes.read(list(by_index.values()), pool, adapter)
        vectors = pipeline.finish(stack_rows(pooled, pooled_width), dimensions)
        rows = vectors.new_zeros(len(items), vectors.shape[1])  # the blanks that were skipped stay zero
        rows[list(by_index)] = vectors
        require_finite(rows, names)
        return rows
