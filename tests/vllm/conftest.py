"""Tests marked `vllm` import it inside their bodies, so that this folder collects without it."""

import contextlib
import importlib
import os

import pytest

from tests.vllm.support import ENVIRONMENT


@pytest.fixture(scope="session")
def vllm():
    # The scheduler, and a lone worker, then run in this process, which makes a start take seconds.
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    return importlib.import_module("vllm")


@pytest.fixture
def engine(vllm):
    """Starts vLLM on a tiny model, by default on our definition. It runs until the next starts."""
    with contextlib.ExitStack() as running:

        def engine(model, **options):
            running.close()
            usual = {"config_format": "zoo", "dtype": "float32", "skip_tokenizer_init": True}
            llm = vllm.LLM(str(model), kv_cache_memory_bytes=2**25, **usual | options)
            running.callback(llm.llm_engine.engine_core.shutdown)
            return llm

        yield engine
