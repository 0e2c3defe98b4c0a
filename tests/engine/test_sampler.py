"""The sampler alone, against the logits processors of transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper
from transformers.generation import MinPLogitsWarper

from tests.support.tiny import assert_close
from zoo.engine.sampling.params import SamplingParams
from zoo.engine.sampling.sampler import Sampler
from zoo.kernels.interface import Kernels

LOGITS = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
HISTORY = [int(LOGITS.argmax()), 3, 11]
FILTERED = [
    (SamplingParams(0.7), []),
    (SamplingParams(1.3, top_k=4), [TopKLogitsWarper(4)]),
    (SamplingParams(1.0, top_p=0.6), [TopPLogitsWarper(0.6)]),
    (SamplingParams(1.0, top_k=6, top_p=0.8), [TopKLogitsWarper(6), TopPLogitsWarper(0.8)]),
    (SamplingParams(1.0, min_p=0.3), [MinPLogitsWarper(0.3)]),
    (SamplingParams(1.0, repetition_penalty=3.0), [RepetitionPenaltyLogitsProcessor(3.0)]),
    (SamplingParams(1e-40, top_p=1e-60), [TopKLogitsWarper(1)]),
    (SamplingParams(1e39, top_k=1), [TopKLogitsWarper(1)]),
    (SamplingParams(1e39, top_k=3), [TopKLogitsWarper(3)]),
]


def draw(settings, streams):
    sampler = Sampler(Kernels(), torch.device("cpu"), len(settings), LOGITS.shape[1])
    for slot, (params, stream) in enumerate(zip(settings, streams, strict=True)):
        sampler.admit(slot, params, stream, np.array(HISTORY), len(HISTORY))
    slots = np.arange(len(settings))
    tokens = sampler.sample(LOGITS.expand(len(settings), -1), slots, np.ones_like(slots)).wait()
    return torch.from_numpy(tokens.ids), torch.from_numpy(tokens.logprobs)


@pytest.mark.parametrize(("params", "filters"), FILTERED)
def test_samples_follow_the_filtered_distribution(params, filters):
    count = 6000
    scores = LOGITS.double() / params.temperature
    unfiltered = scores.log_softmax(-1)[0].float()
    for narrow in filters:
        scores = narrow(torch.tensor([HISTORY]), scores)
    ids, logprobs = draw([params] * count, map(str, range(count)))
    expected = scores.softmax(-1)[0]
    seen = Counter(ids.tolist())
    assert set(seen) == set(expected.nonzero().flatten().tolist())
    for token, share in enumerate(expected.tolist()):
        assert abs(seen[token] / count - share) <= 4 * (share * (1 - share) / count) ** 0.5
    assert_close(logprobs, unfiltered[ids])


def test_a_row_draws_the_same_whatever_the_settings_of_the_others():
    greedy = [SamplingParams(), SamplingParams(repetition_penalty=9.0)]
    settings = [*greedy, *(params for params, _ in FILTERED)] * 5
    streams = list(map(str, range(len(settings))))
    ids, logprobs = draw(settings, streams)
    alone = [draw([params], [stream]) for params, stream in zip(settings, streams, strict=True)]
    assert ids.tolist() == [int(token) for token, _ in alone] and ids[0] != ids[1]
    assert_close(logprobs, torch.cat([logprob for _, logprob in alone]))


def tokens_of_one_stream(device):
    sampler = Sampler(Kernels(), torch.device(device), 1, LOGITS.shape[1])
    sampler.admit(0, SamplingParams(temperature=3.0), "stream", np.array(HISTORY))
    logits = LOGITS.to(device)
    steps = [sampler.sample(logits, np.array([0]), np.array([length])) for length in range(20)]
    return [int(step.wait().ids[0]) for step in steps]


def test_a_stream_gives_new_noise_for_each_token_and_the_same_on_every_device(stand_in):
    on_cpu = tokens_of_one_stream("cpu")
    assert len(set(on_cpu)) > 5
    assert tokens_of_one_stream("cuda") == on_cpu
