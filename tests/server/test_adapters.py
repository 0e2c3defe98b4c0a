"""A live adapter is spoken to with its own template, tokens and stops."""

import json

import transformers

from tests.server.support import call, serving
from tests.support.chatting import QUESTION, chat_model

START, END = 256, 257


def test_every_route_uses_the_files_of_the_adapter_that_it_names(load, tmp_path):
    load(chat_model().folder, trainable=True, lora={"r": 2}).save(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model().folder)
    tokenizer.chat_template = "Q: {{ messages[0].content }}<|turn|>"
    tokenizer.save_pretrained(tmp_path)
    for file in tmp_path.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|im_start|>", "<|turn|>"))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": START}))
    expected = [*tokenizer.encode("Q: Rain?"), START]
    model = load(chat_model().folder)
    model.add_adapter("own", tmp_path)

    ending = {"logit_bias": {START: 100}, "max_tokens": 3}
    assert model.generate("<|turn|>", adapter="own", **ending)[0].prompt_token_ids == [START]
    output = model.submit(QUESTION, adapter="own", **ending).result()
    assert (output.prompt_token_ids, output.token_ids) == (expected, [START])
    assert model.chat(QUESTION, **ending)[0].token_ids == [START] * 3
    for adapter, end in ("own", START), (None, END):
        assert model.chat(QUESTION, choices=["a"], adapter=adapter)[0].token_ids[1:] == [end]
    assert model.generate("a", grammar='start: <|turn|> "a"', adapter="own")[0].token_ids[0] == START

    with serving(model) as found:

        def ask(path, name="own", **body):
            return call(found.port, path, body | {"model": name})[1]

        body = ending | {"messages": QUESTION, "logprobs": True, "return_token_ids": True}
        (choice,) = ask("/v1/chat/completions", **body)["choices"]
        assert (choice["prompt_token_ids"], choice["finish_reason"]) == (expected, "stop")
        assert choice["logprobs"]["content"][0]["token"] == "<|turn|>"
        (choice,) = ask("/v1/completions", prompt="a<|turn|>", echo=True, logprobs=0, max_tokens=0)["choices"]
        assert choice["logprobs"]["tokens"] == ["a", "<|turn|>"]
        assert ask("/tokenize", messages=QUESTION)["tokens"] == expected
        assert ask("/detokenize", tokens=[START]) == {"prompt": "<|turn|>"}
        assert ask("/detokenize", "tiny", tokens=[START]) == {"prompt": "<|im_start|>"}
