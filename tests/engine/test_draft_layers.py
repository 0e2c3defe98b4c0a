"""`draft="mtp"`, against the layers of transformers."""

import pytest
import torch

from tests.support.draft_layers import STORED, with_draft_layers
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.on_ranks import always_draft
from tests.support.tiny import assert_close, random_prompts

PROMPTS = random_prompts(37, 3)


@pytest.mark.parametrize(
    "case", [run(case, quick=case in ("deepseek_v3", "qwen3_5_text")) for case in STORED]
)
def test_draft_layers_guess_as_in_transformers_and_change_no_output(load, tmp_path, monkeypatch, case):
    expected_guess = with_draft_layers(case, tmp_path)
    alone, split = (load(tmp_path, tp, tp, draft="mtp", chunk_tokens=16) for tp in (1, 2))
    for model in alone, split:
        model._client.call(always_draft)
    drafter = alone._client.call(lambda runtime: runtime.engine.runner.drafter)
    guesses = []
    propose = drafter.propose

    def noting(*args):
        drafts = propose(*args)
        guesses.extend((drafter.known_tokens(slot).tolist(), ids[0]) for slot, ids in drafts.items())
        return drafts

    monkeypatch.setattr(drafter, "propose", noting)
    greedy = alone.generate(PROMPTS, max_tokens=6)
    assert [output.token_ids for output in greedy] == [tiny(case).greedy(ids, 6) for ids in PROMPTS]
    assert len(guesses) >= 8 and all(guess == expected_guess(ids) for ids, guess in guesses)

    # So hot that the shared noise decides most tokens, even for layers that know nothing.
    options = {"max_tokens": 30, "temperature": 5, "seed": 0}
    for model in alone, split:
        outputs = model.generate(PROMPTS, **options)
        plain_outputs = load(tmp_path).generate(PROMPTS, **options)
        for output, plain in zip(outputs, plain_outputs, strict=True):
            assert output.token_ids == plain.token_ids
            assert_close(torch.tensor(output.logprobs), torch.tensor(plain.logprobs))
        assert model.stats()["accepted_tokens"] > 20


def test_a_checkpoint_that_was_saved_without_its_draft_layers_says_so(load):
    with pytest.raises(ValueError, match="has none"):
        load(tiny("deepseek_v3").folder, draft="mtp")
