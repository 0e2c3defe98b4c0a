"""The load options that every rank needs, once they have been checked."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankOptions:
    devices: tuple[str, ...]  # one for each rank
    max_length: int
    width: int  # of the model's hidden states
    stages: int
    kernels: str = "auto"
    trainable: bool = False
    cache_bytes: int | None = None
    chunk_tokens: int | None = None
    prefix_cache: bool = True
    fp8_cache: bool = False
    max_sequences: int | None = None
    max_requests: int = 65536
    draft: str | None = None  # "ngram", "mtp" or "checkpoint"
    activations: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.devices[0].startswith("cuda")

    @property
    def sequence_slots(self) -> int:
        """The most sequences that a replica runs at once."""
        for_each_stage = 256 if self.on_gpu else 64
        return self.max_sequences or for_each_stage * self.stages

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step of generation."""
        default = 4096 if self.on_gpu else 512
        return self.chunk_tokens or default

    @property
    def pass_tokens(self) -> int:
        """The most tokens in one forward pass without a cache, as in scoring.

        Large passes spread Python's cost, which weighs most on a narrow model. Small ones fill a pipeline.
        """
        if self.chunk_tokens:
            return self.chunk_tokens
        tokens = min(max(2**21 // self.width, 2048), 8192)
        return max(self.step_tokens, tokens // self.stages)
