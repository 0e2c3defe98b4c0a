"""Baichuan's chat format, which its checkpoints state only as two token ids."""

from pathlib import Path
from typing import Any

from zoo.text.tokenization.tokenizer import Tokenizer

_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role in ['user', 'assistant'] %}<|{{ message.role }}_turn|>"
    "{% elif message.role != 'system' or not loop.first %}"
    "{{ raise_exception('there is no place for a message from ' + message.role) }}"
    "{% endif %}"
    "{{ message.content }}"
    "{% if message.role == 'assistant' and (closes_answers or loop.last and not add_generation_prompt) %}"
    "{{ eos_token }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant_turn|>{% endif %}"
)


class BaichuanTokenizer(Tokenizer):
    """Names the two tokens that open a turn, and adds a chat template that writes them.

    With `closes_answers`, as in Baichuan 1, every past answer is followed by the EOS token.
    """

    def __init__(self, folder: Path, closes_answers: bool) -> None:
        super().__init__(folder, adds_bos=False)
        self.closes_answers = closes_answers

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        generation_config = self.files.object("generation_config.json")
        turn_ids = {role: generation_config.get(f"{role}_token_id") for role in ("user", "assistant")}
        is_chat_model = None not in turn_ids.values()
        if not is_chat_model or settings.get("chat_template"):
            return settings

        added_tokens = dict(settings.get("added_tokens_decoder") or {})
        for role, token in turn_ids.items():
            added_tokens[str(token)] = {"content": f"<|{role}_turn|>"}
        template = f"{{% set closes_answers = {self.closes_answers} %}}{_TEMPLATE}"
        return settings | {"added_tokens_decoder": added_tokens, "chat_template": template}
