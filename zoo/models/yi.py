"""The first Yi class: Llama with other names for its norms. Later Yi checkpoints are plain Llama."""

from pathlib import Path

from zoo.models.llama import Llama
from zoo.models.registry import register
from zoo.text.tokenization.tokenizer import Tokenizer


@register("YiForCausalLM", model_type="Yi")
class Yi(Llama):
    defaults = {
        "vocab_size": 64000,
        "num_key_value_heads": 4,
        "max_position_embeddings": 4096,
        "rope_theta": 5e6,
        "rms_norm_eps": 1e-5,
    }
    norm_keys = ("ln1", "ln2")

    def tokenizer(self, folder: Path) -> Tokenizer:
        return Tokenizer(folder, adds_bos=False)
