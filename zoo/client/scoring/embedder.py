"""One vector for each prompt."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from zoo.checkpoint.sentence_transformers.pipeline import SentencePipeline, read_pipeline
from zoo.client.handle import AdapterName, Handle, Loaded
from zoo.client.scoring.texts import TextReader, prompt_name_at
from zoo.core.checks import whole_number
from zoo.engine.pooling import read_pooled
from zoo.text.prompts import Prompts, namer


class EmbeddingCalls(Handle):
    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded)
        if self.task == "embed":
            _ = self._embedding_pipeline  # a folder that cannot be followed is refused at load

    def embed(
        self,
        prompts: Prompts,
        *,
        prompt_name: str | None = None,
        prefix: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int | None = None,
        names: Sequence[str] | None = None,
        allow_empty: bool = False,
        adapter: AdapterName = None,
    ) -> Tensor:
        """Float32 `[prompts, width]`: of unit length, or else as a sentence-transformers folder says.

        Each text follows `prefix`, or the folder's prompt `prompt_name`. `dimensions` keeps that many leading
        values. `truncate` is whether to cut long prompts, or the number of tokens to cut them to.
        Errors call the prompts by `names`. With `allow_empty`, a blank text that has no tokens gives zeros.
        """
        pipeline = self._embedding_pipeline
        pooled_width = self._family.table_width * len(pipeline.pooling)
        if dimensions is not None:
            whole_number(
                "dimensions", dimensions, 1, pipeline.steps[-1].width if pipeline.steps else pooled_width
            )
        reader = self._prompting(adapter).reader
        texts = TextReader(reader, pipeline, prompt_name=prompt_name, prefix=prefix, truncate=truncate)
        items = texts.listed(prompts)
        name = namer(names, len(items), "prompt")
        read = texts.read_each(items, name, allow_empty)
        found = self._passes(
            list(read.values()), partial(read_pooled, pipeline.pooling, texts.unpooled), adapter=adapter
        )
        vectors = pipeline.finish(stacked(found, pooled_width), dimensions)
        rows = vectors.new_zeros(len(items), vectors.shape[1])
        rows[list(read)] = vectors
        return finite(rows, name)

    @cached_property
    def _embedding_pipeline(self) -> SentencePipeline:
        loaded = self._loaded
        family = self._family
        return read_pipeline(loaded.checkpoint.root, family.table_width, loaded.pooling, causal=family.causal)


def stacked(found: list[list[Tensor]], width: int) -> Tensor:
    """A row for each prompt, from what its pass found."""
    if not found:
        return torch.empty(0, width, dtype=torch.float32, device="cpu")
    return torch.stack([row for (row,) in found])


def finite(rows: Tensor, name: Callable[[int], str] = prompt_name_at) -> Tensor:
    if faulty := (~rows.isfinite().all(1)).nonzero().flatten().tolist():
        raise ValueError(
            f"the result for {name(faulty[0])} is not finite: the weights are damaged, "
            "or the model overflows and needs a wider dtype"
        )
    return rows
