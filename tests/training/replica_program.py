"""What each of six launched ranks runs for test_replica_samples.py."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import zoo
from zoo.data.samples import SampleReader

RANK = int(os.environ["RANK"])
FOLDER = sys.argv[1]
SAMPLES, PACKED, LOSS, NORM, LOGPROBS = torch.load(sys.argv[2])


@contextmanager
def counting(name):
    with mock.patch.object(SampleReader, name, autospec=True, side_effect=getattr(SampleReader, name)) as spy:
        yield spy


def keep_logprobs(out, sample):
    return 0, {"logprobs": out.logprobs, "count": 1}


def check_step(model, optimizer, samples, **options):
    assert model.forward_backward(samples, microbatch_tokens=20, **options) == pytest.approx(LOSS, rel=1e-5)
    assert optimizer.step() == pytest.approx(NORM, rel=1e-4)


def check_outputs(model, expected):
    torch.testing.assert_close([each["logprobs"] for each in model.outputs], expected, rtol=1e-4, atol=1e-4)
    assert model.metrics == {"count": len(SAMPLES)}


def check_layout(dp, **layout):
    replica = RANK // (6 // dp)
    with zoo.load(FOLDER, device="cpu", trainable=True, **layout) as model:
        optimizer = model.optimizer(torch.optim.SGD, lr=0)
        with counting("check") as checks, counting("followed_part") as digests:
            check_step(model, optimizer, iter(SAMPLES))
        assert checks.call_count <= len(SAMPLES) // dp + 1
        assert digests.call_count <= 2 * (len(SAMPLES) // dp + 1)
        check_step(model, optimizer, [PACKED])
        model.evaluate(SAMPLES, loss=keep_logprobs)
        check_outputs(model, LOGPROBS)

        # The first replica brings most of the samples, and the last brings none.
        places = [slice(0, 9), slice(9, None), *[slice(0)] * 4][replica]
        check_step(model, optimizer, SAMPLES[places], local=True)
        model.evaluate(SAMPLES[places], loss=keep_logprobs, local=True)
        check_outputs(model, LOGPROBS[places])

        bad = [*SAMPLES[:3], SAMPLES[3] | {"labels": [1]}, *SAMPLES[4:], {}]
        with pytest.raises(ValueError, match="^sample 3 has"):
            model.forward_backward(bad)
        shifted = [sample | {"input_ids": sample["input_ids"][::-1]} for sample in SAMPLES]
        for others in shifted, SAMPLES[1:]:
            with pytest.raises(ValueError, match="the ranks made different calls: .* pass local=True"):
                model.forward_backward(others if replica == 1 else SAMPLES)
        with pytest.raises(ValueError, match="rank 5 gave other samples|gave other samples than rank 5"):
            model.forward_backward(shifted if RANK == 5 else SAMPLES)
        with pytest.raises(ValueError, match="samples is empty"):
            model.forward_backward([] if RANK == 4 else SAMPLES)
        with pytest.raises(ValueError, match="rank 5 called invoke with different arguments"):
            model.forward_backward(SAMPLES, scale=2 if RANK == 5 else 1)

        if RANK == 0:
            check_step(model, optimizer, iter(SAMPLES))
            model.evaluate(SAMPLES, loss=keep_logprobs)
            check_outputs(model, LOGPROBS)
            with pytest.raises(ValueError, match="none may be in follow"):
                model.forward_backward(SAMPLES, local=True)
        model.follow()
        check_step(model, optimizer, SAMPLES)


check_layout(dp=6)
check_layout(dp=3, cp=2)
check_layout(dp=3, pp=2)
