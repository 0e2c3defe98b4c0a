"""Files that llama.cpp's own converter and quantiser made. The first run builds the quantiser."""

import json
import re

import pytest

from benchmarks import llama_cpp, peers
from benchmarks.checkpoints import model_folder
from benchmarks.perplexity import chapter
from benchmarks.process import isolated, run
from benchmarks.quantized import halves_perplexity
from benchmarks.workloads import MODEL
from tests.support.checks import check
from tests.support.gguf_files import FAMILIES, LLAMA3_ROTARY, family_model
from tests.support.tiny import saved

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

_FIELDS = {"llama": LLAMA3_ROTARY | {"max_position_embeddings": 16384}}
TEXT = "Grüße aus Köln: 1234567 tides,  two  moons 🌊\n\n\tand it's <|im_end|> over.\n"


@pytest.mark.parametrize(
    "model_type", sorted(FAMILIES.keys() - {"gpt_oss"})
)  # it converts that from MXFP4 alone
def test_a_converted_family_computes_as_its_source(load, tmp_path, model_type):
    reference = saved(family_model(model_type, **_FIELDS.get(model_type, {})))
    vocabulary = {"model": {"vocab": {str(token): token for token in range(101)}}, "added_tokens": []}
    (reference.folder / "tokenizer.json").write_text(
        json.dumps(vocabulary)
    )  # which Gemma 3's converter counts
    program = peers.llama_cpp_source() / "convert_hf_to_gguf.py"
    (file,) = isolated(llama_cpp.convert_to_gguf_files, program, reference.folder, tmp_path, ["F32"])
    check(load(file, 2), reference)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M"])
def test_smollm2_has_the_tokens_and_the_perplexity_of_llama_cpp(load, tmp_path, kind):
    file = llama_cpp.quantized(llama_cpp.converted(model_folder(MODEL), "f16"), kind, tmp_path)
    model, text = load(file, 2 if kind == "Q4_K_M" else 1, dtype="float32"), chapter("specialnames")
    assert halves_perplexity(model, text, 2) == pytest.approx(
        llama_cpp.perplexity(file, text, 512, 2), rel=0.01
    )
    listed = run([peers.llama_cpp_program("llama-tokenize"), "-m", file, "--ids", "--no-escape", "-p", TEXT])
    assert model.tokenize(TEXT) == [json.loads(re.findall(r"\[.*\]", listed)[-1])]
    prompt, greedy = "The first ten numbers are one, two, three,", ["-n", 12, "--temp", 0, "-no-cnv"]
    theirs = run([peers.llama_cpp_program("llama-completion"), "-m", file, "-p", prompt, *greedy])
    assert (prompt + model.generate([prompt], max_tokens=12, temperature=0)[0].text).strip() == theirs.strip()
    messages = [{"role": "user", "content": "Hello"}]
    chats = [own.chat(messages, max_tokens=1)[0].prompt_token_ids for own in (model, load(MODEL))]
    assert chats[0] == chats[1]
