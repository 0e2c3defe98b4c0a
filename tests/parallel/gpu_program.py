"""What each of two launched ranks runs for test_gpu_launch.py: a checkpoint's folder, then the steps."""

import os
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

import zoo
from tests.support import on_gpus, on_ranks

ME = int(os.environ["RANK"])
FOLDER = sys.argv[1]
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
unclosed = []


def with_graphs(**options):
    model = zoo.load(FOLDER, 2, device="cuda", cache_bytes=2**24, **options)
    output = model.generate([[1, 2, 3]], **GREEDY)[0]
    scored = model.logprobs([[1, 2, 3, *output.token_ids]])[0][2:]
    torch.testing.assert_close(torch.tensor(output.logprobs), scored, atol=3e-5, rtol=1e-4)
    assert all(model._client.call(on_ranks.captured_steps))
    assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
    return model


def one_visible_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAND_IN_VISIBLE_DEVICES", str(ME))
        with with_graphs() as model:
            assert model._client.call(on_gpus.devices) == ["cuda:0"] * 2
        patch.setenv("STAND_IN_VISIBLE_DEVICES", "0")
        with pytest.raises(ValueError, match="needs 2 GPUs on a host that has 1"):
            with_graphs()


def chosen_gpus():
    with torch.cuda.device(1 - ME), with_graphs() as model:
        assert model._client.call(on_gpus.devices) == ["cuda:1", "cuda:0"]
    with torch.cuda.device(0), with_graphs() as model:
        assert model._client.call(on_gpus.devices) == ["cuda:0", "cuda:1"]


def updates():
    with with_graphs() as model:
        weight = -load_file(f"{FOLDER}/model.safetensors")["lm_head.weight"].cuda()
        model.update_weights({"lm_head.weight": weight})
        assert torch.equal(model.get_weight("lm_head.weight"), weight.cpu())
        with pytest.raises(ValueError, match="different arguments"):
            model.update_weights({"lm_head.weight": weight.roll(ME, 0)})


def fails():
    with pytest.raises(RuntimeError, match="rank 1 raised OSError"):
        with_graphs()._client.call(on_gpus.fail_on_rank_1)


def gets_stuck():
    model = with_graphs(timeout=4)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="GPU of rank 0 waited for other ranks through the timeout of 4 s"):
        model._client.call(on_gpus.leave_the_others_waiting)
    assert time.monotonic() - start < 15


def exits_without_closing():
    unclosed.append(with_graphs())


if __name__ == "__main__":
    if os.environ.get("ON_THE_STAND_IN"):
        import tests.support.stand_in.always  # noqa: F401
    for step in sys.argv[2:]:
        globals()[step]()
        os.write(1, f"[{ME}] passed {step}\n".encode())
