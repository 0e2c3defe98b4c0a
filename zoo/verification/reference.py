"""What `verify` compares with: the checkpoint in transformers, in float32 and with eager attention."""

import importlib.util
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from loaders.formats import transformers as transformers_format
from loaders.names import unwrapped
from zoo.checkpoint.checkpoint import Checkpoint


def reference_class(checkpoint: Checkpoint) -> Any:
    """The checkpoint's model class in transformers. Raises ValueError if no reference can be loaded."""
    model_class = getattr(transformers, checkpoint.architecture, None)
    if model_class is None or checkpoint.format is not transformers_format:
        raise ValueError(f"transformers cannot read this {checkpoint.architecture}, so there is no reference")
    if checkpoint.adapter and not importlib.util.find_spec("peft"):
        raise ValueError("the reference for an adapter is PEFT, which is not installed: pip install peft")
    return model_class


def load_reference(checkpoint: Checkpoint, model_class: Any, labels: int | None) -> Any:
    """The model in transformers, with any adapter applied by PEFT.

    `labels` is the width of a value head, in which an adapter may differ from its base.
    """
    assert checkpoint.folder is not None
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if not checkpoint.adapter:
        return model_class.from_pretrained(checkpoint.folder, **options).eval()
    from peft import PeftModel

    if labels:
        options |= {"num_labels": labels, "ignore_mismatched_sizes": True}
    model = _load_without_adapter(checkpoint.folder, model_class, options)
    if model.config.get_text_config().vocab_size != checkpoint.family.vocabulary:
        model.resize_token_embeddings(checkpoint.family.vocabulary, mean_resizing=False)

    # An adapter for feature extraction was made on the backbone alone, as the names of its tensors show.
    prefixes = tuple(f"{name}." for name, _ in model.named_children())
    is_for_whole_model = all(
        unwrapped(name).startswith(prefixes) for name in checkpoint.adapter.stored.tensors
    )
    adapted = model if is_for_whole_model else model.base_model
    PeftModel.from_pretrained(adapted, checkpoint.adapter.folder.path)  # this changes it in place
    return model.eval()


def _load_without_adapter(folder: Path, model_class: Any, options: Mapping[str, Any]) -> Any:
    """transformers would itself apply an adapter that lies beside the model, so it is shown the rest."""
    with tempfile.TemporaryDirectory(prefix="zoo-") as links:
        for path in folder.iterdir():
            if not path.name.startswith("adapter_"):
                Path(links, path.name).symlink_to(path)
        return model_class.from_pretrained(links, **options)


def logits_in_one_pass(reference: Any, ids: Tensor, tokens: Sequence[int]) -> Tensor:
    """The logits from which each of `tokens` follows the prompt `ids` and the tokens before it."""
    sequence = torch.cat([ids, ids.new_tensor([tokens[:-1]])], dim=1)
    output = reference(sequence, use_cache=False, logits_to_keep=len(tokens))
    return output.logits[0, -len(tokens) :]


def logits_step_by_step(reference: Any, inputs: Mapping[str, Tensor], tokens: Sequence[int]) -> Tensor:
    """The logits from which each of `tokens` follows, computed through the reference's own KV cache."""
    prompt_length = inputs["input_ids"].shape[1]

    def forced_token(_batch_index: int, ids: Tensor) -> list[int]:
        return [tokens[len(ids) - prompt_length]]

    # The checkpoint's own generation config could end the generation early.
    reference.generation_config = transformers.GenerationConfig()
    result = reference.generate(
        **inputs,
        max_new_tokens=len(tokens),
        prefix_allowed_tokens_fn=forced_token,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(result.logits)


def sentence_vectors(folder: Path, texts: Sequence[str]) -> Tensor:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(list(texts), convert_to_tensor=True)
