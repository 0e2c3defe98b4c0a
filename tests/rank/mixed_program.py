"""What each of two launched ranks runs for test_mixed_devices.py: a checkpoint's folder, then the answers."""

import json
import os
import sys

import pytest
import torch

import zoo

if os.environ["RANK"] == "0":
    import tests.support.stand_in.always  # noqa: F401
else:
    assert not torch.cuda.is_available()

folder = sys.argv[1]
expected = json.loads(sys.argv[2])

with pytest.raises(ValueError, match="rank 1 is to run on cuda:0, but its host has 0 GPUs"):
    zoo.load(folder, pp=2, device=["cpu", "cuda:0"])

with zoo.load(folder, pp=2, device=["cuda", "cpu"], layers=[2, 1], trainable=True) as model:
    (output,) = model.generate([expected["prompt"]], max_tokens=8, temperature=0, ignore_eos=True)
    assert output.token_ids == expected["tokens"]
    optimizer = model.optimizer(lr=0.01)
    assert model.forward_backward(expected["samples"]) == pytest.approx(expected["loss"], rel=1e-4)
    optimizer.step()
    assert model.evaluate(expected["samples"]) < expected["loss"]
print("passed")
