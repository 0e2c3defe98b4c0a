"""Tests marked `vllm` import it inside their bodies, so that this folder collects without it."""

import contextlib
import gc
import importlib
import os
from pathlib import Path

import pytest

from tests.integrations.vllm.support import ENVIRONMENT


@pytest.fixture(scope="session")
def vllm():
    # The scheduler, and a lone worker, then run in this process, which makes a start take seconds.
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    return importlib.import_module("vllm")


@pytest.fixture
def engine(vllm):
    """Starts vLLM on a tiny model, by default with zoo's definition. It runs until the next one starts."""
    with contextlib.ExitStack() as running:

        def engine(model, **options):
            running.close()
            gc.collect()  # an old engine that is freed later takes the new one's process groups with it
            lacks_tokenizer = isinstance(model, Path) and not any(model.glob("tokenizer*"))
            defaults = {"config_format": "zoo", "dtype": "float32", "skip_tokenizer_init": lacks_tokenizer}
            llm = vllm.LLM(str(model), kv_cache_memory_bytes=2**25, **defaults | options)
            running.callback(llm.llm_engine.engine_core.shutdown)
            return llm

        yield engine
