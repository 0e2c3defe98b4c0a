"""Any text family behind vLLM's model interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_pp_indices, get_tp_group
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.activations import PoolerNormalize
from vllm.model_executor.layers.pooler.seqwise import (
    EmbeddingPoolerHead,
    SequencePooler,
    get_seq_pooling_method,
)
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import set_default_torch_dtype

from loaders.tensors.load import load_weights
from parallel.mesh import Layout
from zoo.blocks import Scope
from zoo.blocks.encoder import TypedPrompt
from zoo.checkpoint.sentence_transformers.pipeline import read_pipeline
from zoo.core.batch import Batch, Chunk
from zoo.definition.network import LayerRange, Network
from zoo.integrations.vllm.checkpoint import served_checkpoint
from zoo.integrations.vllm.host import VllmAttention, VllmGroup
from zoo.integrations.vllm.pooling import LastUnpadded
from zoo.kernels import choose_kernels


@contextmanager
def _torch_defaults() -> Iterator[None]:
    """Restores float32 and the CPU as torch's defaults.

    vLLM builds a model with the model's dtype as the default, in which rotary frequencies lose precision.
    """
    with set_default_torch_dtype(torch.float32), torch.device("cpu"):
        yield


class ZooModel(nn.Module):
    """One rank's `Network`, on vLLM's groups, layer range and attention."""

    supports_pp = True
    task = "embed"

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config
        tp = VllmGroup(get_tp_group())
        pp = get_pp_group()
        self.tp_rank = tp.rank
        self.device = torch.get_default_device()
        # With the pooling runner, vLLM derives an embedding model from a generator.
        task = "embed" if config.convert_type == "embed" else self.task
        with _torch_defaults():
            self.checkpoint = served_checkpoint(config, config_only=False)
            self.blueprint = self.checkpoint.blueprint(Layout(tp.size, pp.world_size), task, config.dtype)
            family = self.blueprint.family
            kernels = choose_kernels("auto", self.device, dtype=self.blueprint.dtype)
            attend = partial(VllmAttention, vllm_config, prefix, self.device)
            at = Scope(tp, config.dtype, kernels.pack, kernels=kernels, attend=attend)
            layers = range(*get_pp_indices(family.depth, pp.rank_in_group, pp.world_size))
            layer_range = LayerRange.of(family, layers, first=pp.is_first_rank, last=pp.is_last_rank)
            self.network = Network(family, at, [layer_range], self.blueprint.task)

        scales_file = vllm_config.additional_config.get("kv_scales")
        has_fp8_cache = vllm_config.cache_config.cache_dtype in ("fp8", "fp8_e4m3")
        if scales_file is not None and not has_fp8_cache:
            raise ValueError("kv_scales are for an FP8 cache; pass kv_cache_dtype='fp8' too")
        # By layer and then by tp rank: the scales of the keys and of the values.
        self.kv_scales = (
            self.checkpoint.kv_scales(self.blueprint, scales_file, used=True) if has_fp8_cache else {}
        )

    def read_weights(self) -> None:
        """zoo's loader calls this, in place of `load_weights`."""
        with _torch_defaults():
            load_weights(self.network, self.checkpoint.source(self.blueprint), self.device)

    def load_weights(self, weights: Any) -> None:
        raise NotImplementedError("zoo's models in vLLM read their weights once, and take no others")

    def process_weights_after_loading(self) -> None:
        """Called once vLLM has reset the attention layers' scales to 1."""
        for module in self.network.modules():
            if isinstance(module, VllmAttention) and module.layer in self.kv_scales:
                k_scale, v_scale = self.kv_scales[module.layer][self.tp_rank]
                module.set_scales(k_scale, v_scale)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """vLLM knows a model by this method, but calls it only for inputs that zoo refuses."""
        raise NotImplementedError("zoo's models in vLLM take token ids, not embeddings")

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        hidden = torch.zeros(batch_size, self.blueprint.family.width, dtype=dtype, device=device)
        return IntermediateTensors({"hidden": hidden})

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        ids = torch.zeros_like(positions) if input_ids is None else input_ids.long()
        # Sequences end before any rotary depends on their length (see `length_limit`), so the positions can
        # stand in for the horizons.
        batch = Batch(ids, positions, horizons=positions)
        if token_type_ids is not None:
            # Blocks read token types from the prompts, so the whole batch is shown to them as one prompt.
            prompt = TypedPrompt(ids.tolist(), token_types=token_type_ids.tolist())
            batch.chunks = [Chunk.whole(prompt)]
        received = None if intermediate_tensors is None else intermediate_tensors["hidden"]
        hidden = self.network(batch, received)
        return hidden if self.network.last else IntermediateTensors({"hidden": hidden})


class ZooForCausalLM(ZooModel):
    task = "generate"

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.network.head(hidden_states)


class ZooForEmbedding(ZooModel):
    is_pooling_model = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        pooling = vllm_config.model_config.pooler_config.seq_pooling_type
        with _torch_defaults():
            self.pipeline = read_pipeline(
                self.checkpoint.root, self.blueprint.family.table_width, pooling.lower()
            )
        head = EmbeddingPoolerHead(self._project, torch.float32, PoolerNormalize())
        pooler = SequencePooler(get_seq_pooling_method(pooling), head)
        self.pooler = DispatchPooler({"embed": pooler})

    def _project(self, vectors: Tensor) -> Tensor:
        """Run the sentence-transformers modules that follow the pooling, whose weights are on the CPU."""
        for step in self.pipeline.steps:
            vectors = step(vectors.cpu())
        return vectors.to(self.device)


class ZooForSequenceClassification(ZooModel):
    is_pooling_model = True
    score_type = "cross-encoder"
    task = "value"

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        pooling = _classifier_pooling(self.blueprint.whole.head)
        config = vllm_config.model_config.pooler_config
        self.pooler = DispatchPooler.for_seq_cls(config, pooling=pooling, classifier=self._classify)

    def _classify(self, pooled: Tensor) -> Tensor:
        head = self.network.head
        rows = pooled.to(self.blueprint.dtype)
        return head.of_rows(rows) if head.scored is None else head(rows)


def _classifier_pooling(head: Any) -> Any:
    """vLLM's pooling for a value head, whose `scored` is the token that it reads, or None for the mean."""
    if head.scored is None:
        return get_seq_pooling_method("MEAN")
    if head.scored == 0:
        return get_seq_pooling_method("CLS")
    if head.scored == -1 and head.padding_id is not None:
        return LastUnpadded(head.scored_place)
    return get_seq_pooling_method("LAST")
