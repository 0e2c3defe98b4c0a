"""`zoo serve`, called with the `openai` client."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.integrations.vllm.support import ENVIRONMENT, PROMPTS, with_words
from tests.support.families import tiny
from tests.support.tiny import assert_close

pytestmark = pytest.mark.vllm

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Name three rivers."}]
OWN_FAMILY = """
import zoo
from zoo.blocks import Steps
from zoo.models.llama import Llama

@zoo.register("RawLlamaForCausalLM", model_type="raw_llama")
class RawLlama(Llama):
    def final(self, at):
        return Steps()

    def unused(self, task):
        return ["model.norm"]
"""


@contextmanager
def served(folder, *arguments):
    """A client of `zoo ARGUMENTS`, the server's process and its log."""
    from openai import APIConnectionError, OpenAI

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "zoo", *map(str, arguments), "--dtype=float32", f"--port={port}"]
    command += ["--", f"--kv-cache-memory-bytes={2**26}", "--max-model-len=128", "--served-model-name=model"]
    environment = os.environ | ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    log = folder / "server.log"
    with log.open("w") as file:
        server = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environment)
    try:
        with OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
            while True:
                assert server.poll() is None, log.read_text()
                try:
                    client.models.list()
                    break
                except APIConnectionError:
                    time.sleep(0.5)
            yield client, server, log
    finally:
        if server.poll() is None:
            server.terminate()
            server.wait(60)


@pytest.mark.hub
def test_chat_and_streaming_at_pp_2(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    reference = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    new = reference.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt.input_ids.shape[1] :]
    expected = tokenizer.decode(new, skip_special_tokens=True)

    with served(tmp_path, "serve", CHAT_MODEL, "--pp=2") as (client, server, log):
        assert "Resolved architecture: ZooForCausalLM" in log.read_text()
        request = {"model": "model", "messages": MESSAGES, "max_tokens": 16, "temperature": 0}
        assert client.chat.completions.create(**request).choices[0].message.content == expected
        pieces = [
            part.choices[0].delta.content for part in client.chat.completions.create(**request, stream=True)
        ]
        assert len(pieces) > 2 and "".join(filter(None, pieces)) == expected

        with pytest.raises(Exception, match="does not answer to the name"):
            client.models.list(extra_headers={"Host": "other.test"})

        connections = []
        for process in [server, *server.children(recursive=True)]:
            connections += process.net_connections()
        listening = [connection for connection in connections if connection.status == psutil.CONN_LISTEN]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_embeddings_from_a_users_own_family(tmp_path):
    folder = with_words(tiny("llama").folder, architectures=["RawLlamaModel"], model_type="raw_llama")
    (tmp_path / "family.py").write_text(OWN_FAMILY)

    with served(tmp_path, "--define", tmp_path / "family.py", "serve", folder) as (client, _, _):
        texts = [" ".join(map(str, ids)) for ids in PROMPTS]
        vectors = [item.embedding for item in client.embeddings.create(model="model", input=texts).data]

    backbone = transformers.AutoModel.from_pretrained(tiny("llama").folder)
    backbone.norm = torch.nn.Identity()
    with torch.no_grad():
        states = [backbone(torch.tensor([ids])).last_hidden_state[0, -1] for ids in PROMPTS]
    assert_close(torch.tensor(vectors), F.normalize(torch.stack(states)))
