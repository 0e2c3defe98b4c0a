"""What a load asks of a GPU, and what it does where the Triton kernels do not work. On the stand-in."""

import pytest
import torch

from tests.support import on_gpus, on_ranks
from tests.support.checks import PROMPTS, check
from tests.support.families import tiny
from tests.support.gpus import INTERPRETED, REAL
from tests.training.support import check_training, expected_for
from zoo.kernels import Kernels, fused, gpu
from zoo.kernels import triton as triton_passes
from zoo.kernels.triton import TritonKernels


@pytest.fixture(autouse=True)
def first_use():
    expected_for("llama")  # before the stand-in, which would slow it
    on_gpus.forget_verdicts()
    yield
    on_gpus.forget_verdicts()


def kernels_of(model):
    return model._client.call(lambda runtime: type(runtime.stage.kernels))


def spoil(monkeypatch, owner, name):
    """Make a kernel's results a tenth too large."""
    right = getattr(owner, name)

    def wrong(*args, **options):
        result = right(*args, **options)
        return result * 1.1 if isinstance(result, torch.Tensor) else [part * 1.1 for part in result]

    monkeypatch.setattr(owner, name, staticmethod(wrong) if isinstance(owner, type) else wrong)


@pytest.mark.parametrize("gpus", [REAL, INTERPRETED], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "exact"),
    [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False), (torch.float32, False)],
)
def test_the_triton_kernels_pass_their_check(gpus, dtype, exact):
    assert gpu.triton_fault(torch.device("cuda", 0), dtype, exact) == ""


def test_wrong_kernels_give_way_to_torch_in_generation_and_training(stand_in, monkeypatch):
    spoil(monkeypatch, TritonKernels, "rms_norm")
    spoil(monkeypatch, triton_passes, "norm_backward")
    with pytest.warns(RuntimeWarning, match="plain torch, which is slower.*the norm of torch.float32"):
        model = stand_in.load(tiny("llama").folder, trainable=True)
    assert kernels_of(model) is Kernels
    check(model, tiny("llama"), PROMPTS[1:2])
    check_training(model, "llama")
    with pytest.raises(ValueError, match="exact=True needs the Triton kernels, but.*disagree"):
        stand_in.load(tiny("llama").folder, exact=True)


def test_a_wrong_backward_pass_is_kept_from_the_fused_functions(stand_in, monkeypatch):
    spoil(monkeypatch, triton_passes, "gated_backward")
    x = torch.randn(3, 8, device="cuda", requires_grad=True)
    with pytest.warns(RuntimeWarning, match="the gate's gradients"):
        result = torch.autograd.grad(fused.gated(x, "silu").sum(), x)
    torch.testing.assert_close(result, torch.autograd.grad(Kernels().gated(x, "silu").sum(), x))


def test_a_kernel_that_cannot_be_built_gives_way_but_a_full_gpu_is_not_held_against_it(stand_in, monkeypatch):
    errors = iter([torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("Failed to find C compiler")])

    def fail(*_):
        raise next(errors)

    monkeypatch.setattr(TritonKernels, "rms_norm", fail)
    with pytest.raises(torch.OutOfMemoryError):
        stand_in.load(tiny("llama").folder)
    with pytest.warns(RuntimeWarning, match="RuntimeError: Failed to find C compiler"):
        assert kernels_of(stand_in.load(tiny("llama").folder)) is Kernels


def test_the_check_runs_once(stand_in):
    launches = []
    for _ in range(2):
        with stand_in.machine.log() as events:
            assert kernels_of(stand_in.load(tiny("llama").folder)) is TritonKernels
        launches.append(sum("checking.py" in line for _, line in events))
    assert launches[0] > 0 == launches[1]


@pytest.mark.slow
def test_all_ranks_give_way_if_one_must(stand_in):
    """Or the others would wait for it in the collectives of their captures."""
    workers = stand_in.workers(2)
    workers.call(on_gpus.make_old, 1)
    try:
        with pytest.raises(ValueError, match="compute capability 7.5"):
            stand_in.load(tiny("llama").folder, 2, dtype="bfloat16")
        with pytest.warns(RuntimeWarning, match="compute capability 7.5"):
            model = stand_in.load(tiny("llama").folder, 2)
        check(model, tiny("llama"), PROMPTS[1:2])
        assert model._client.call(on_ranks.captured_steps) == [[], []]
    finally:
        workers.call(on_gpus.make_old, None)


@pytest.mark.parametrize("capability", [(7, 0), (7, 5)])
def test_a_gpu_before_ampere_refuses_bfloat16_and_runs_other_types_on_torch(stand_in, capability):
    stand_in.machine.capability = capability
    for kernels in "auto", "torch":
        with pytest.raises(
            ValueError, match=r"bfloat16, but .* 7\.\d, which is below 8\.0; pass dtype='float32'"
        ):
            stand_in.load(tiny("llama").folder, dtype="bfloat16", kernels=kernels)
    with pytest.raises(ValueError, match="exact=True needs .* below 8.0"):
        stand_in.load(tiny("llama").folder, exact=True)
    with pytest.warns(RuntimeWarning, match="plain torch, which is slower.*below 8.0"):
        assert kernels_of(stand_in.load(tiny("llama").folder, dtype="float16")) is Kernels


def test_ampere_takes_bfloat16(stand_in):
    stand_in.machine.capability = (8, 0)
    assert kernels_of(stand_in.load(tiny("llama").folder, dtype="bfloat16")) is TritonKernels


@pytest.mark.after_quick
def test_workers_keep_nccl_from_registering_the_buffers_of_graphs(stand_in):
    model = stand_in.load(tiny("llama").folder, 2)
    assert model._client.call(on_gpus.variable, "NCCL_GRAPH_REGISTER") == ["0", "0"]


@pytest.mark.slow
@pytest.mark.parametrize("allocator", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_registered_graphs_are_refused_with_expandable_segments(stand_in, allocator):
    workers = stand_in.workers(2)
    folder = tiny("llama").folder
    try:
        workers.call(on_gpus.set_variables, {"NCCL_GRAPH_REGISTER": "1"})
        assert stand_in.load(folder, 2)._client.call(on_gpus.variable, "NCCL_GRAPH_REGISTER") == ["1", "1"]
        workers.call(on_gpus.set_variables, {allocator: "max_split_size_mb:64, expandable_segments:True"})
        with pytest.raises(ValueError, match=f"expandable_segments:True in {allocator}.*unset NCCL_GRAPH"):
            stand_in.load(folder, 2)
    finally:
        workers.call(on_gpus.set_variables, {"NCCL_GRAPH_REGISTER": "0", allocator: ""})
