"""What the tests of the vLLM plugin share."""

import json
import shutil

import tokenizers
import torch
import transformers

from tests.support.tiny import SIZES, assert_close, new_folder, random_prompts
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.integrations.vllm.coverage import lacking

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding needs two cores for each rank
    "OMP_NUM_THREADS": "1",
}
PROMPTS = random_prompts(1, 7, 40)
NEW_TOKENS = 8


def changed(folder, **fields):
    """A copy of a checkpoint, with other fields in its config."""
    copy = shutil.copytree(folder, new_folder(), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | fields))
    return copy


def with_words(folder, **fields):
    """A copy of a checkpoint with a tokenizer, in which each id is spelt as its number."""
    folder = changed(folder, **fields)
    words = {str(token): token for token in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def lacking_in(folder):
    return lacking(Checkpoint(folder, config_only=True).family)


def serving_classes(llm):
    """The name of the model's class in each worker."""
    return [view.partition("(")[0] for view in llm.collective_rpc("get_model_inspection")]


def as_requests(prompts):
    return [{"prompt_token_ids": ids} for ids in prompts]


def generate(llm, prompts=PROMPTS, count=NEW_TOKENS):
    """For each prompt, its greedy tokens and their log-probs."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, detokenize=False)
    results = []
    for request in llm.generate(as_requests(prompts), sampling, use_tqdm=False):
        output = request.outputs[0]
        logprobs = [output.logprobs[step][token].logprob for step, token in enumerate(output.token_ids)]
        results.append((list(output.token_ids), torch.tensor(logprobs)))
    return results


def assert_matches(results, reference, prompts=PROMPTS):
    for prompt, (tokens, logprobs) in zip(prompts, results, strict=True):
        logits = reference.logits(prompt + tokens)[len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1).max(-1)
        assert tokens == expected.indices.tolist()
        assert_close(logprobs, expected.values)
