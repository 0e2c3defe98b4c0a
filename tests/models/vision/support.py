"""Tiny vision-language models in transformers, and processors' dicts for them."""

import copy
import json
import random
from functools import cache
from inspect import signature

import torch
import transformers
from safetensors.torch import save_file

from tests.support.cases import gemma4, hybrids
from tests.support.matrix import run
from tests.support.networks import network_of
from tests.support.tiny import SIZES, assert_close, new_folder, randomize, saved

IMAGE, VIDEO = 99, 100
AUDIO, BREAK, END = 98, 8, 9  # Gemma 4's third placeholder, and what follows the rows of a Pixtral image
MLLAMA_IMAGE = SIZES["vocab_size"]  # past the head's rows, as in the releases
TEXT = SIZES | {"intermediate_size": 70, "num_key_value_heads": 3, "head_dim": 8}
# Three heads: uneven at tp=2, and fewer than the ranks at tp=4. An image is 4 x 4 patches.
TOWER = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "image_size": 16,
    "patch_size": 4,
}
SIGLIP = TOWER | {"model_type": "siglip_vision_model"}
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
QWEN = {
    "text_config": TEXT
    | {
        "num_hidden_layers": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]},
    },
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
}
QWEN_TOWER = {"depth": 3, "num_heads": 3, "patch_size": 4}
INTERLEAVED = {
    "rope_type": "default",
    "rope_theta": 50.0,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
QWEN3_TOWER = QWEN_TOWER | {
    "hidden_size": 24,
    "intermediate_size": 37,
    "out_hidden_size": 48,
    "num_position_embeddings": 36,
}
QWEN3_TEXT = TEXT | {"num_hidden_layers": 4, "head_dim": 12, "rope_parameters": INTERLEAVED}
# Features follow each of the first three layers, so some cross every boundary between stages.
QWEN3 = QWEN | {"vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1, 2]}}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
# A quarter of each head turns, in four pairs.
QWEN35_TEXT = TEXT | hybrids.DELTA | {"head_dim": 32, "rope_parameters": INTERLEAVED}
QWEN35 = QWEN | {"vision_config": QWEN3_TOWER}
GEMMA4 = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
GEMMA4_TOWER = {name: size for name, size in TOWER.items() if name != "image_size"} | {
    "num_key_value_heads": 3,
    "head_dim": 8,
    "pooling_kernel_size": 2,
    "position_embedding_size": 80,
}
STEPPED = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.5,
}
CONFIGS = {
    "llava": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model"},
        "image_token_index": IMAGE,
    },
    "llava/siglip": {
        "text_config": TEXT | {"model_type": "qwen2", "tie_word_embeddings": True},
        "vision_config": SIGLIP,
        "image_token_index": IMAGE,
        "vision_feature_layer": [0, -1, 1],
        "vision_feature_select_strategy": "full",
        "multimodal_projector_bias": False,
    },
    "paligemma": {
        "text_config": TEXT | {"model_type": "gemma"},
        "vision_config": SIGLIP | {"vision_use_head": False},
        "image_token_index": IMAGE,
        "projection_dim": 48,
    },
    "paligemma/2": {
        "text_config": TEXT | WINDOWED | {"model_type": "gemma2", "final_logit_softcapping": None},
        "vision_config": SIGLIP | {"vision_use_head": False},
        "image_token_index": IMAGE,
        "projection_dim": 48,
    },
    "gemma3": {
        "text_config": TEXT | WINDOWED,
        "vision_config": SIGLIP | {"image_size": 32, "vision_use_head": False},
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 16,
    },
    "qwen2_vl": QWEN | {"vision_config": QWEN_TOWER | {"embed_dim": 24, "hidden_size": 48, "mlp_ratio": 2}},
    "qwen2_5_vl": QWEN
    | {
        "vision_config": QWEN_TOWER
        | {
            "hidden_size": 24,
            "intermediate_size": 37,
            "out_hidden_size": 48,
            "window_size": 24,
            "fullatt_block_indexes": [1],
        }
    },
    "mllama": {
        "text_config": TEXT | {"num_hidden_layers": 5, "cross_attention_layers": [1, 4], "bos_token_id": 1},
        "vision_config": {name: size for name, size in TOWER.items() if name != "num_attention_heads"}
        | {
            "attention_heads": 3,
            "num_global_layers": 2,
            "intermediate_layers_indices": [0, 2],
            "vision_output_dim": 72,
        },
        "image_token_index": MLLAMA_IMAGE,
    },
    "qwen3_vl": QWEN3 | {"text_config": QWEN3_TEXT, "tie_word_embeddings": True},
    "qwen3_vl_moe": QWEN3 | {"text_config": QWEN3_TEXT | EXPERTS | {"mlp_only_layers": [1]}},
    "qwen3_5": QWEN35 | {"text_config": QWEN35_TEXT, "tie_word_embeddings": True},
    "qwen3_5_moe": QWEN35 | {"text_config": QWEN35_TEXT | EXPERTS | {"shared_expert_intermediate_size": 27}},
    "gemma4": GEMMA4
    | {
        "text_config": SIZES | gemma4.SHARING | {"pad_token_id": 0},
        "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True},
    },
    "gemma4/experts": GEMMA4
    | {
        "text_config": SIZES | gemma4.EXPERTS | {"pad_token_id": 0, "use_bidirectional_attention": "vision"},
        "vision_config": GEMMA4_TOWER | {"standardize": True, "num_key_value_heads": 1},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": TOWER | {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"},
        "image_token_index": IMAGE,
        "tie_word_embeddings": False,
    },
    "mistral3/ministral3": {
        "text_config": TEXT | {"model_type": "ministral3", "rope_parameters": STEPPED},
        "vision_config": TOWER | {"model_type": "pixtral", "rope_theta": 50.0},
        "image_token_index": IMAGE,
        "vision_feature_layer": -2,
        "multimodal_projector_bias": True,
    },
}
FAMILIES = [case for case in CONFIGS if "/" not in case]
# The quick tests take these through every check, and the others through a few.
THOROUGH = ("llava", "paligemma", "gemma3", "qwen2_vl", "qwen2_5_vl", "mllama")


def each(cases=FAMILIES):
    return [run(case, quick=case.partition("/")[0] in THOROUGH) for case in cases]


def tower_of(model):
    return next(part.tower for part in network_of(model).embedding.modules() if hasattr(part, "tower"))


@torch.no_grad()
def _finish_gemma4(model, seed):
    """Bounds that clip, and the other stored buffers."""
    generator = torch.Generator().manual_seed(seed)
    for name, value in gemma4.finished(model).model.vision_tower.state_dict().items():
        if name.endswith(("_min", "_max", "std_bias", "std_scale")):
            value.uniform_(1, 2, generator=generator).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith("q_norm.weight"):
            value.mul_(len(value) ** -0.5)


@torch.no_grad()
def _finish_qwen3_5(model):
    """These norms add 1 to their weights. A gain of 2 would magnify the reference's own rounding."""
    for name, weight in model.model.language_model.named_parameters():
        if "norm" in name and "linear_attn" not in name:
            weight.sub_(1)


def random_model(case, seed=0):
    config = transformers.AutoConfig.for_model(case.partition("/")[0], **copy.deepcopy(CONFIGS[case]))
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    randomize(model, seed)
    if case.startswith("qwen3_5"):
        _finish_qwen3_5(hybrids.with_lasting_states(model))
    if case.startswith("gemma4"):
        _finish_gemma4(model, seed)
    # Greedy decoding must not choose a placeholder, which the reference would take for a missing image's.
    with torch.no_grad():
        model.lm_head.weight[[IMAGE, VIDEO, *[AUDIO] * case.startswith("gemma4")]] *= 1e-3
    return model


@cache
def tiny(case):
    return saved(random_model(case))


def with_tensors(case, tensors, config=None):
    folder = new_folder()
    text = json.dumps(config) if config else (tiny(case).folder / "config.json").read_text()
    (folder / "config.json").write_text(text)
    save_file({name: value.clone() for name, value in tensors.items()}, folder / "model.safetensors")
    return folder


def _padded_grid(rows, columns):
    positions = [[column, row] for row in range(rows) for column in range(columns)]
    return torch.tensor(positions + [[-1, -1]] * (68 - len(positions)))


def sample(case, *parts, seed=0):
    """A processor's dict. Each part is a count of text tokens, "image" (16 tokens), "small" or "video".

    The text depends on the parts alone, and the pixels on the seed too.
    """
    family, words = case.partition("/")[0], random.Random(0)
    generator = torch.Generator().manual_seed(seed)
    kinds = [part for part in parts if isinstance(part, str)]

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    grids = {"image": (1, 8, 8), "small": (1, 4, 10), "video": (2, 2, 10)}
    ids = []
    for part in parts:
        if isinstance(part, int):
            ids += [words.randrange(2, AUDIO if family == "gemma4" else IMAGE) for _ in range(part)]
        elif part == "video" and family.startswith(("qwen3", "gemma4")):
            ids += [*[VIDEO] * 5, 3, *[VIDEO] * 5]  # its frames have text between them
        elif family == "mistral3":
            _, rows, columns = grids[part]
            ids += [*([*[IMAGE] * (columns // 2), BREAK] * (rows // 2))[:-1], END]
        elif family.startswith(("qwen", "gemma4")):
            ids += [VIDEO if part == "video" else IMAGE] * (torch.Size(grids[part]).numel() // 4)
        else:
            ids += [MLLAMA_IMAGE] if family == "mllama" else [IMAGE] * 16
    ids = torch.tensor([ids])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if not kinds:
        return inputs
    if family.startswith("qwen"):
        inputs["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
        for key, name in (("pixel_values", "image"), ("pixel_values_videos", "video")):
            if own := [grids[kind] for kind in kinds if (kind == "video") == (name == "video")]:
                inputs[f"{name}_grid_thw"] = torch.tensor(own)
                inputs[key] = noise(int(torch.tensor(own).prod(1).sum()), 96)
        if family == "qwen2_5_vl" and "video" in kinds:
            inputs["second_per_grid_ts"] = torch.tensor([1.0] * kinds.count("video"))
    elif family == "gemma4":
        inputs["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
        for key, name in (("pixel_values", "image"), ("pixel_values_videos", "video")):
            own = [grids[kind] for kind in kinds if (kind == "video") == (name == "video")]
            if frames := [_padded_grid(*grid) for count, *grid in own for _ in range(count)]:
                inputs[f"{name}_position_ids"], inputs[key] = torch.stack(frames), noise(len(frames), 68, 48)
        if "video" in kinds:
            inputs["num_frames_per_video"] = torch.tensor([2] * kinds.count("video"))
    elif family == "mistral3":
        inputs["image_sizes"] = sizes = torch.tensor([grids[kind][1:] for kind in kinds]) * 4
        inputs["pixel_values"] = noise(len(kinds), 3, *sizes.amax(0).tolist())
    elif family == "mllama":
        tiles = torch.tensor([[1, 1, 1, 1] if kind == "image" else [1, 1, 0, 0] for kind in kinds])
        latest = (ids[0] == MLLAMA_IMAGE).cumsum(0) - 1
        shown = latest[:, None] == torch.arange(len(kinds))
        shown[-1] = True  # the last token, and so each new one, sees all images, with blank tiles between
        inputs["pixel_values"] = noise(1, len(kinds), 4, 3, 16, 16)
        inputs["aspect_ratio_ids"] = torch.tensor([[6 if kind == "image" else 2 for kind in kinds]])
        inputs["aspect_ratio_mask"] = tiles[None]
        inputs["cross_attention_mask"] = (shown[:, :, None] * tiles)[None]
    else:
        side = CONFIGS[case]["vision_config"]["image_size"]
        inputs["pixel_values"] = noise(len(kinds), 3, side, side)
        if family == "gemma3":
            inputs["token_type_ids"] = (ids == IMAGE).long()
        if family == "paligemma":
            inputs["token_type_ids"] = (torch.arange(ids.shape[1]) >= ids.shape[1] - 2).long()[None]
    return inputs


def mixed(case):
    """Text alone, one image, and several of different sizes."""
    video = ("video", 2) if case.startswith(("qwen", "gemma4")) else ()
    return [
        sample(case, 5),
        sample(case, 3, "image", 4),
        sample(case, 1, "small", 2, "image", 3, *video, seed=1),
    ]


def continued(inputs, tokens):
    """`inputs` with more text at the end."""
    longer = dict(inputs)
    new = torch.tensor([tokens], dtype=torch.int64)
    for key, value in inputs.items():
        if key == "input_ids":
            longer[key] = torch.cat([value, new], 1)
        elif key.endswith(("attention_mask", "token_type_ids")):
            longer[key] = torch.cat([value, value[:, -1:].repeat_interleave(len(tokens), 1)], 1)
    return longer


def logits_of(reference, inputs):
    key = "num_frames_per_video"
    if key in inputs and key not in signature(transformers.Gemma4ForConditionalGeneration.forward).parameters:
        # transformers 5.17 takes Gemma 4's frames in a stack for each video.
        inputs = inputs | {key: inputs[key][None] for key in ("pixel_values_videos", "video_position_ids")}
    return reference(**inputs, use_cache=False).logits[0]


@torch.no_grad()
def check_outputs(reference, prompts, outputs):
    """One pass of the reference over each result checks every cached step of ours."""
    for inputs, output in zip(prompts, outputs, strict=True):
        logits = logits_of(reference, continued(inputs, output.token_ids[:-1]))
        expected = logits[-len(output.token_ids) :].log_softmax(-1).max(-1)
        assert output.token_ids == expected.indices.tolist()
        assert_close(torch.tensor(output.logprobs), expected.values)


def greedy(model, prompts, **options):
    return model.generate(prompts, **{"max_tokens": 7, "temperature": 0, "ignore_eos": True} | options)


@torch.no_grad()
def check(model, reference, prompts):
    for logits, inputs in zip(model.logits(prompts), prompts, strict=True):
        assert_close(logits, logits_of(reference, inputs))
    check_outputs(reference, prompts, greedy(model, prompts))
