"""First token and decode speed with one image, beside transformers, on mid-sized random models."""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import zoo
from benchmarks.report import Row, parser, report
from benchmarks.timing import seconds

IMAGE = 3  # the placeholder's id
WORDS = 32  # after the image
Inputs = dict[str, torch.Tensor]


def cases(depth: int) -> dict[str, tuple[dict[str, Any], Inputs]]:
    """A config and a prompt for each way of joining a tower, of `depth` layers, to a language model."""
    text: dict[str, Any] = {
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_hidden_layers": 2 * depth,
        "vocab_size": 32000,
    }
    text |= {"num_attention_heads": 12, "num_key_value_heads": 4, "bos_token_id": 1}
    text |= {"eos_token_id": None, "pad_token_id": None}
    tower: dict[str, Any] = {"hidden_size": 768, "intermediate_size": 3072, "patch_size": 14}
    square = tower | {"num_hidden_layers": depth, "num_attention_heads": 12, "image_size": 224}
    gridded = tower | {"depth": depth, "num_heads": 12, "out_hidden_size": 768, "intermediate_size": 2048}
    gridded |= {"fullatt_block_indexes": [depth - 1]}
    tiled = tower | {
        "num_hidden_layers": depth,
        "num_global_layers": 1,
        "attention_heads": 12,
        "image_size": 168,
    }
    tiled |= {"intermediate_layers_indices": [0], "vision_output_dim": 2 * 768}
    rope = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}}
    crossing = {"cross_attention_layers": list(range(1, 2 * depth, 5))}

    def ids(placeholders: int) -> Inputs:
        tokens = torch.tensor([[1, *[IMAGE] * placeholders, *range(10, 10 + WORDS)]])
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    grid = {"pixel_values": torch.randn(24 * 24, 1176), "image_grid_thw": torch.tensor([[1, 24, 24]])}
    grid["mm_token_type_ids"] = (ids(144)["input_ids"] == IMAGE).long()
    tiles = {"pixel_values": torch.randn(1, 1, 4, 3, 168, 168), "aspect_ratio_ids": torch.tensor([[6]])}
    tiles |= {
        "aspect_ratio_mask": torch.ones(1, 1, 4),
        "cross_attention_mask": torch.ones(1, WORDS + 2, 1, 4),
    }
    return {
        "llava": (
            {"text_config": text, "vision_config": square, "image_token_index": IMAGE},
            ids(256) | {"pixel_values": torch.randn(1, 3, 224, 224)},
        ),
        "qwen2_5_vl": (
            {"text_config": text | rope, "vision_config": gridded, "image_token_id": IMAGE},
            ids(144) | grid,
        ),
        "mllama": (
            {"text_config": text | crossing, "vision_config": tiled, "image_token_index": IMAGE},
            ids(1) | tiles,
        ),
    }


def phases(engines: list[Callable[[int], object]], steps: int, repeats: int) -> list[tuple[float, float]]:
    """Each engine's best time to the first token, and for `steps` more. They take turns, to share noise."""
    for generate in engines:
        generate(5)
    rounds = [[(seconds(each, 1), seconds(each, 1 + steps)) for each in engines] for _ in range(repeats)]
    best = torch.tensor(rounds).amin(0).tolist()
    return [(first, whole - first) for first, whole in best]


def zoo_generate(model: Any, inputs: Inputs, count: int) -> object:
    return model.generate([inputs], max_tokens=count, temperature=0, ignore_eos=True)


def transformers_generate(model: Any, inputs: Inputs, count: int) -> object:
    return model.generate(**inputs, max_new_tokens=count, do_sample=False)


def compare(kind: str, fields: dict[str, Any], inputs: Inputs, steps: int, repeats: int) -> list[Row]:
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(fields))
    auto, dtypes = transformers.AutoModelForImageTextToText, ("bfloat16", "float32")
    with tempfile.TemporaryDirectory() as folder:
        auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        peers = [auto.from_pretrained(folder, dtype=dtype) for dtype in dtypes]
        with zoo.load(folder, device="cpu", prefix_cache=False, progress=False) as model:
            engines = [partial(transformers_generate, peer, inputs) for peer in peers]
            (first, rest), *theirs = phases([partial(zoo_generate, model, inputs), *engines], steps, repeats)
    name = f"{kind}, {peers[0].num_parameters() / 1e6:.0f}M"
    (their_first, quickest), (their_rest, fastest) = (
        min(zip(times, dtypes, strict=True)) for times in zip(*theirs, strict=True)
    )
    return [
        Row(
            f"{name}: first token",
            "ms",
            first * 1e3,
            f"transformers, {quickest}",
            their_first * 1e3,
            at_most=1,
        ),
        Row(
            f"{name}: decode",
            "tokens/s",
            steps / rest,
            f"transformers, {fastest}",
            steps / their_rest,
            at_least=2,
        ),
    ]


def main() -> None:
    options = parser(__doc__).parse_args()
    depth, steps, repeats = (1, 8, 1) if options.quick else (6, 32, 3)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    rows = [row for kind, case in cases(depth).items() for row in compare(kind, *case, steps, repeats)]
    notes = [
        f"One image and {WORDS} words, then {steps} greedy steps; best of {repeats}, no prefix cache.",
        "zoo runs in bfloat16, and transformers in whichever of bfloat16 and float32 is faster.",
    ]
    report(rows, options, notes)


if __name__ == "__main__":
    main()
