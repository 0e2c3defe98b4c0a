"""Long, seeded runs in which nothing may drift or leak."""

import copy
import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import zoo
from benchmarks.memory import peak, reset_peak
from parallel.launch import Workers
from tests.support.matrix import run
from tests.support.on_ranks import engine_holdings, from_each_rank
from tests.support.tiny import randomize
from tests.support.worded import worded

MB = 2**20


def _resident(pids):
    return [psutil.Process(pid).memory_info().rss for pid in pids]


@pytest.mark.parametrize("turns", [4, run(25, quick=False)])
@pytest.mark.after_quick
def test_threads_aborts_and_updates_in_a_small_cache_leave_each_request_as_it_is_alone(load, turns):
    folder = worded().folder
    rng = random.Random(0)
    crowded = load(folder, 2, 2, cache_bytes=100_000, chunk_tokens=24, max_length=128)
    lone = load(folder, prefix_cache=False)
    weights = copy.deepcopy(worded().model)
    prefixes = [[rng.randrange(100) for _ in range(length)] for length in (0, 16, 40, 64)]
    kept_open = []
    memory = []

    def new_job():
        options = {"max_tokens": rng.randint(1, 20), "temperature": rng.choice([0, 0.8]), "top_k": 30}
        options |= {"stop": rng.choice([None, [3, 50], "7"]), "seed": rng.randrange(10**6)}
        prompt = rng.choice(prefixes) + [rng.randrange(100) for _ in range(rng.randint(1, 20))]
        return rng.choice(["generate", "stream", "submit", "abort"]), prompt, options

    def perform(job):
        kind, prompt, options = job
        if kind == "generate":
            return crowded.generate([prompt], **options)[0]
        if kind == "stream":
            return "".join(crowded.stream(prompt, **options))
        request = crowded.submit(prompt, **options)
        if kind == "abort":
            next(iter(request))
            request.abort()
        return request.result()

    for turn in range(turns):
        jobs = [new_job() for _ in range(40)]
        abandoned = crowded.stream(new_job()[1], max_tokens=30)
        next(abandoned)
        if turn % 2:
            kept_open.append(abandoned)
        with ThreadPoolExecutor(12) as threads:
            results = [threads.submit(perform, job) for job in jobs]
            for some in results[5], results[20]:
                some.result()
                crowded.update_weights(weights.state_dict())  # equal ones, so that results stay comparable
        for (_, prompt, options), result in zip(jobs, results, strict=True):
            output = result.result()
            alone = lone.generate([prompt], **options)[0]
            if isinstance(output, str):
                assert output == alone.text
                continue
            count = len(output.token_ids) if output.finish_reason == "abort" else None
            assert output.token_ids == alone.token_ids[:count] and (count or output.text == alone.text)
            assert output.logprobs == pytest.approx(alone.logprobs[:count], abs=1e-4)
        for model in (crowded, lone):
            model.update_weights(randomize(weights, seed=turn).state_dict())
        memory.append(_resident(crowded.pids))
    kept_open.clear()
    del abandoned
    crowded.generate([[1]], max_tokens=1)
    assert not any(crowded._client.call(engine_holdings))
    assert not crowded._client.tracker.unfinished
    assert all(last - early < 8 * MB for early, last in zip(memory[turns * 2 // 5], memory[-1], strict=True))


@pytest.mark.slow
def test_fifty_loads_and_closes_leave_nothing_behind(workers):
    pool = workers(2)
    this = psutil.Process()

    def cycle(**options):
        with zoo.load(worded().folder, device="cpu", **options) as model:
            model.generate([[1, 2, 3]], max_tokens=5)

    def holdings():
        gc.collect()
        processes = [this, *map(psutil.Process, pool.pids)]
        maps = Path("/proc/self/maps").read_text()
        files = {name for name in os.listdir("/dev/shm") if not name.startswith("sem.")}  # other tests' locks
        shared = files, maps.count("/dev/shm") + maps.count("memfd:")
        return len(this.children(recursive=True)), [process.num_fds() for process in processes], shared

    kinds = [{}, {"tp": 2, "_workers": pool}, {"pp": 2, "_workers": pool}]
    for options in kinds:
        cycle(**options)
    before = holdings()
    memory = _resident(pool.pids)
    # tests/parallel starts and ends fifty sets of workers. Here, where each imports torch, two must do.
    for options in [*kinds * 16, {"tp": 2}, {"pp": 2}]:
        cycle(**options)
    assert holdings() == before
    assert all(last - first < 16 * MB for first, last in zip(memory, _resident(pool.pids), strict=True))


def _peak_growth(pool, action):
    """How far each rank's peak memory rose above what it held before `action`."""
    before = pool.call(from_each_rank, reset_peak)
    result = action()
    return result, [most - held for most, held in zip(pool.call(from_each_rank, peak), before, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("pickled", [False, True])
def test_loading_and_saving_stay_within_their_memory(tmp_path, pickled):
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 8, "vocab_size": 8192}
    with pytest.warns(UserWarning, match="random"), zoo.load("llama", config=sizes, device="cpu") as source:
        source.save(tmp_path)
    if pickled:
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    largest = 8192 * 768 * 4
    with Workers(4, preload=["zoo.rank.runtime"]) as pool:
        with (
            pytest.warns(UserWarning, match="random"),
            zoo.load("llama", 2, 2, device="cpu", _workers=pool) as warm,
        ):
            warm.logprobs([[1] * 99])
        model, growth = _peak_growth(pool, lambda: zoo.load(tmp_path, 2, 2, device="cpu", _workers=pool))
        for grown, rank in zip(growth, zoo.plan(tmp_path, 2, 2, device="cpu").ranks, strict=True):
            assert 0.9 * rank.weight_bytes < grown <= 1.25 * rank.weight_bytes + largest
        if not pickled:
            _, growth = _peak_growth(pool, lambda: model.save(tmp_path / "again", shard_bytes=largest))
            assert max(growth) < 6 * largest


def test_scoring_a_long_prompt_never_holds_all_its_logits(load):
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 100_000}
    with pytest.warns(UserWarning, match="random"):
        model = load("llama", config=sizes)
    for temperature in (1, 1, 0.7):  # `malloc` keeps large blocks on its heap only once it has freed one
        before = reset_peak()
        assert model.logprobs([list(range(2000))], temperature=temperature)[0].isfinite().all()
        assert peak() - before < 2000 * 100_000 * 4 / 4
