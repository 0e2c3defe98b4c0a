"""Another tool's folder that resembles one of zoo's older saves is not taken for one."""

import json
import shutil

import pytest

import zoo
from tests.loaders.quantized.support import checkpoint, plain
from tests.support.adapters import adapted
from tests.support.families import tiny
from tests.support.quantized import RECIPES
from tests.support.rewritten import respelt
from tests.support.tiny import assert_close, new_folder, random_prompts
from zoo.checkpoint.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

(IDS,) = random_prompts(19)
BOTH_DTYPES = {"dtype": "float32", "torch_dtype": "float32"}


def change_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_the_tensors_tell_whether_an_older_compression_config_still_holds(load):
    older = {"compression_config": RECIPES["compressed/packed"].config, **BOTH_DTYPES}
    reference = checkpoint("compressed/packed")
    quantized = respelt(reference, ["quantization_config"], **older)
    assert_close(load(quantized).logits([IDS])[0], reference.logits(IDS))
    assert zoo.plan(quantized).ranks == zoo.plan(reference.folder).ranks

    dequantized = respelt(plain("llama"), **older)
    for config_only in (False, True):
        assert "quantization_config" not in Checkpoint(dequantized, config_only=config_only).fields
    (dequantized / "model.safetensors").unlink()  # with no tensors to tell, the config counts
    assert "quantization_config" in Checkpoint(dequantized, config_only=True).fields


def test_an_adapter_beside_a_copy_of_its_base_is_merged_and_any_other_is_refused(load):
    reference = adapted(tiny("llama"), target_modules=["q_proj"])
    folder = shutil.copytree(tiny("llama").folder, new_folder(), dirs_exist_ok=True)
    shutil.copytree(reference.folder, folder, dirs_exist_ok=True)
    change_json(folder / "config.json", **BOTH_DTYPES)
    change_json(folder / "adapter_config.json", base_model_name_or_path=str(tiny("llama").folder))
    assert_close(load(folder).logits([IDS])[0], reference.logits(IDS))

    for base_name in ("someone/base", str(folder), str(folder / "gone")):
        change_json(folder / "adapter_config.json", base_model_name_or_path=base_name)
        with pytest.raises(OSError, match="may or may not have it merged in.*adapter=False.*adapter= too"):
            load(folder)
    assert_close(load(folder, adapter=folder).logits([IDS])[0], reference.logits(IDS))
    assert_close(load(folder, adapter=False).logits([IDS])[0], tiny("llama").logits(IDS))


@pytest.mark.parametrize("train_json", ['[{"text": "a"}]', '{"epochs": 3}', '{"text": "a"}\n{"text": "b"}'])
def test_another_tools_train_json_does_not_switch_on_the_fields_that_transformers_ignores(train_json):
    base = respelt(tiny("llama"), partial_rotary_factor=0.5)
    adapter = shutil.copytree(
        adapted(tiny("llama"), target_modules=["q_proj"]).folder, new_folder(), dirs_exist_ok=True
    )
    (adapter / "train.json").write_text(train_json)
    (adapter / "losses.jsonl").touch()
    assert "zoo_follows" not in Checkpoint(base, adapter=adapter).fields
