import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from loaders.tensors.kv_scales import read_scale_file
from parallel.partition import Heads
from tests.support.families import tiny
from tests.support.tiny import JSON_VALUES, assert_close, new_folder, random_prompts

IDS = random_prompts(21)[0]
# So small that most values are clipped: a scale that reaches the wrong layer or tensor changes much.
SCALES = [(0.001, 0.003), (0.002, 0.0005), (0.004, 0.0015)]
FP8 = {"kv_cache_dtype": "fp8"}


class RoundingCache(transformers.DynamicCache):
    """Gives transformers' attention what an FP8 cache would. `scales[layer]` may be one for each KV head."""

    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, layer, *args, **options):
        scales = (torch.tensor(scale).view(-1, 1, 1) for scale in self.scales[layer])
        keys, values = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), scales, strict=True)
        )
        return super().update(keys, values, layer, *args, **options)


@torch.no_grad()
def assert_uses(model, scales, case="llama"):
    output = model.generate([IDS], max_tokens=6)[0]
    ids = IDS + output.token_ids
    expected = tiny(case).model(torch.tensor([ids]), past_key_values=RoundingCache(scales)).logits[0]
    assert_close(model.logits([ids])[0], expected)
    assert_close(torch.tensor(output.logprobs), expected[len(IDS) - 1 : -1].log_softmax(-1).amax(-1))


def scale_tensors(scales, names=("k_scale", "v_scale"), layers="model.layers"):
    pairs = (
        (layer, name, value)
        for layer, pair in enumerate(scales)
        for name, value in zip(names, pair, strict=False)
    )
    return {f"{layers}.{layer}.self_attn.{name}": torch.tensor(value) for layer, name, value in pairs}


def with_tensors(tensors, case="llama"):
    folder = shutil.copytree(tiny(case).folder, new_folder(), dirs_exist_ok=True)
    save_file(load_file(tiny(case).folder / "model.safetensors") | tensors, folder / "model.safetensors")
    return folder


def scale_file(ranks, **changes):
    factors = {rank: dict(enumerate(layers)) for rank, layers in enumerate(ranks)}
    document = {"model_type": "llama", "kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": factors}}
    (file := new_folder() / "scales.json").write_text(json.dumps(document | changes))
    return file


@pytest.mark.parametrize(
    "names",
    [
        ("k_scale", "v_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("k_proj.output_scale", "v_proj.output_scale"),
        ("attn.k_scale", "attn.v_scale"),
        ("kv_scale",),
        ("k_scale",),
    ],
)
def test_stored_scales_reach_their_own_layers(load, names):
    others = scale_tensors([(9.0, 9.0)] * 3, ("q_proj.output_scale", "prob_output_scale"))
    model = load(with_tensors(scale_tensors(SCALES, names) | others), 2, 2, **FP8)
    assert_uses(model, SCALES if len(names) == 2 else [(k, k) for k, _ in SCALES])


def test_opts_scales_are_found_without_the_prefix(load):
    folder = with_tensors(scale_tensors(SCALES, layers="decoder.layers"), "opt")
    assert_uses(load(folder, pp=3, **FP8), SCALES, "opt")


def test_scales_outlive_updates_and_saves_and_can_be_updated(load, tmp_path):
    model = load(with_tensors(scale_tensors(SCALES)), pp=2, **FP8)
    assert_uses(model, SCALES)
    model.update_weights(tiny("llama").model.state_dict())
    assert_uses(model, SCALES)
    model.update_weights({"model.layers.2.self_attn.v_scale": torch.tensor(0.0007)})
    model.save(tmp_path)
    for each in (model, load(tmp_path, **FP8)):
        assert_uses(each, [*SCALES[:2], (SCALES[2][0], 0.0007)])


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 0.0, -1.0])
def test_a_scale_that_is_no_positive_number_is_named(load, bad):
    with pytest.raises(ValueError, match="layers.1.self_attn.v_scale"):
        load(with_tensors(scale_tensors([(1.0, 1.0), (1.0, bad)])), **FP8)
    with pytest.raises(ValueError, match="rank 0, layer 1"):
        load(tiny("llama").folder, kv_scales=scale_file([[1.0, bad, 1.0]]), **FP8)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_layer_with_no_scales_gets_1_if_fp8_holds_its_values(load):
    folder = with_tensors(scale_tensors(SCALES[:2]))
    assert_uses(load(folder, pp=2, **FP8), [*SCALES[:2], (1.0, 1.0)])
    assert_close(load(folder).logits([IDS])[0], tiny("llama").logits(IDS))


@pytest.mark.parametrize(("gain", "tp"), [(2.0**10, 2), (2.0**-12, 1)])
def test_keys_and_values_outside_the_range_of_fp8_are_not_lost_without_scales(load, gain, tp):
    """The gains cancel out, so this is the same model."""
    gains = {"k_proj": gain, "q_proj": 1 / gain, "v_proj": gain, "o_proj": 1 / gain}
    weights = tiny("llama").model.state_dict()
    folder = with_tensors({name: x * gains.get(name.split(".")[-2], 1) for name, x in weights.items()})

    def error(model):
        return (model.logits([IDS])[0] - tiny("llama").logits(IDS)).abs().mean()

    rounding = error(load(tiny("llama").folder, **FP8))
    model = load(folder, tp, **FP8)
    assert error(model) < 1.1 * rounding
    model.update_weights({"model.layers.2.self_attn.kv_scale": torch.tensor(gain)})  # the others keep theirs
    assert error(model) < 1.1 * rounding
    assert error(load(folder, kv_scales=scale_file([[1.0] * 3]), **FP8)) > 3 * rounding


@pytest.mark.parametrize(
    ("tp", "by_head"),
    [(2, lambda a, b: [a, a, b]), (3, lambda a, b: [a, a, b]), (1, lambda a, b: [max(a, b)] * 3)],
)
def test_a_file_made_for_two_ranks_serves_any_tp(load, tp, by_head):
    file = scale_file(list(zip(*SCALES, strict=True)))
    model = load(tiny("llama").folder, tp, 2 if tp < 3 else 1, kv_scales=file, **FP8)
    assert_uses(model, [(by_head(*pair),) * 2 for pair in SCALES])


@pytest.mark.parametrize(
    ("ranks", "changes", "cause"),
    [
        ([[1, 1, 1]], {"model_type": "opt"}, "model_type 'opt'"),
        ([[1, 1, 1]], {"version": 2}, "version 2"),
        ([[1, 1]], {}, "3 layers"),
        ([[1, 1, 1]] * 7, {}, "at most 6"),
        ([], {"kv_cache": {"dtype": "int8", "scaling_factor": {}}}, "'int8'"),
    ],
)
def test_a_file_for_something_else_is_refused_with_the_reason(load, ranks, changes, cause):
    with pytest.raises(ValueError, match=cause):
        load(tiny("llama").folder, kv_scales=scale_file(ranks, **changes), **FP8)


@given(JSON_VALUES, st.integers(0, 4))
def test_any_damage_to_a_scale_file_is_a_named_error(value, depth):
    file = scale_file([[1.0, 1.0, 1.0]])
    parent = root = {"": json.loads(file.read_text())}
    *path, last = ["", "kv_cache", "scaling_factor", "0", "1"][: depth + 1]
    for name in path:
        parent = parent[name]
    parent[last] = value
    file.write_text(json.dumps(root[""]))
    try:
        assert read_scale_file(file, "llama", range(3), Heads(6, 3, 8), 1)[1] == [(float(value),) * 2]
    except OSError as error:
        assert "scales.json" in str(error)


def test_an_fp8_cache_takes_half_the_bytes_of_a_bfloat16_one(load):
    def bytes_per_page(**options):
        model = load(tiny("llama").folder, dtype="bfloat16", **options)
        model.generate([IDS], max_tokens=1)
        return model.module.layers[0].attention.block.attend.cache.keys[0].nbytes

    assert 2 * bytes_per_page(**FP8) == bytes_per_page() == 16 * 3 * 8 * 2


def test_calibration_leaves_room_above_each_ranks_largest_value(load, tmp_path):
    load(tiny("llama").folder, 2, 2).calibrate([IDS, IDS[:5]], tmp_path / "scales.json")
    written = json.loads((tmp_path / "scales.json").read_text())["kv_cache"]["scaling_factor"]
    for index, layer in enumerate(tiny("llama").model(torch.tensor([IDS])).past_key_values.layers):
        peaks = torch.cat([layer.keys, layer.values]).abs().amax((0, 2, 3)).tolist()
        for rank, peak in {"0": max(peaks[:2]), "1": peaks[2]}.items():
            assert written[rank][str(index)] == pytest.approx(2 * peak / 448, rel=1e-4)
    model = load(tiny("llama").folder, kv_scales=tmp_path / "scales.json", **FP8)
    assert 0 < (model.logits([IDS])[0] - tiny("llama").logits(IDS)).abs().mean() < 0.1
