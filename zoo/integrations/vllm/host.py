"""vLLM's process group and attention, in the forms that a `Scope` takes."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import GroupCoordinator
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.utils.torch_utils import set_default_torch_dtype

from parallel.communicator import Communicator
from zoo.blocks import Scope
from zoo.core.batch import Batch
from zoo.integrations.vllm.checkpoint import padded_head_size
from zoo.kernels.attention import AttentionSpec


class VllmGroup(Communicator):
    """The collectives of a forward pass. vLLM itself carries tensors between stages."""

    def __init__(self, coordinator: GroupCoordinator) -> None:
        super().__init__(coordinator.rank_in_group, coordinator.world_size)
        self.coordinator = coordinator

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        if op != "sum":
            raise ValueError(f"vLLM's groups can only sum, not take the {op}")
        return self.coordinator.all_reduce(tensor)

    def all_gather(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        # vLLM gathers only parts of equal width, so each is padded to the widest and then cut again.
        widest = max(sizes)
        padded = F.pad(tensor, (0, widest - sizes[self.rank]))
        parts = self.coordinator.all_gather(padded, -1).split(widest, -1)
        return torch.cat([part[..., :size] for part, size in zip(parts, sizes, strict=True)], -1)


class VllmAttention(nn.Module):
    """Attends through vLLM's cache. Heads are padded with zeros to a size that its kernels have."""

    def __init__(
        self, config: VllmConfig, prefix: str, device: torch.device, at: Scope, spec: AttentionSpec
    ) -> None:
        super().__init__()
        if not spec.causal and spec.soft_cap:
            raise ValueError(f"vLLM's bidirectional attention would ignore the soft cap of {spec.soft_cap}")
        self.layer = at.layer
        self.spec = spec
        self.padding = padded_head_size(spec.head_size) - spec.head_size
        attention_class = Attention if spec.causal else EncoderOnlyAttention
        with set_default_torch_dtype(at.dtype), device:
            self.attn = attention_class(
                spec.heads,
                spec.head_size + self.padding,
                spec.scale,
                num_kv_heads=spec.kv_heads,
                alibi_slopes=spec.slopes and list(spec.slopes),
                cache_config=config.cache_config,
                logits_soft_cap=spec.soft_cap,
                per_layer_sliding_window=spec.window,
                prefix=f"{prefix}.layers.{at.layer}.attn",
            )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, lse: bool = False) -> Tensor:
        if lse:
            raise ValueError("vLLM's attention gives no log-sum-exp, which this model's sinks need")
        if not self.padding:
            return self.attn(q, k, v).view(q.shape)
        q, k, v = (F.pad(heads, (0, self.padding)) for heads in (q, k, v))
        output = self.attn(q, k, v).view(q.shape)
        return output[..., : -self.padding]

    def set_scales(self, k_scale: float, v_scale: float) -> None:
        """Set an FP8 cache's scales in each of the forms that vLLM's back ends read."""
        for name, scale in [("_k_scale", k_scale), ("_v_scale", v_scale)]:
            getattr(self.attn, name).fill_(scale)
            getattr(self.attn, f"{name}_cpu").fill_(scale)
            setattr(self.attn, f"{name}_float", scale)
