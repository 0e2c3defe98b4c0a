"""Conversations with images, through the checkpoint's processor."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError
from zoo.text.tokenizer import Messages, Tokenizer

_IMAGE_SETTINGS = ("processor_config.json", "preprocessor_config.json")


class ImageTokenizer(Tokenizer):
    """`kind` names a processor in transformers, which gets `options`, and may itself write a missing BOS."""

    def __init__(self, folder: Path, kind: str, writes_bos: bool = False, **options: Any) -> None:
        super().__init__(folder)
        self.kind, self.writes_bos, self.options = kind, writes_bos, options

    def processor_class(self) -> type:
        import transformers

        class WithoutAbsentParts(transformers.ProcessorMixin):
            def __init__(self, *parts: Any, **named: Any) -> None:
                super().__init__(*parts, **{name: part for name, part in named.items() if part is not None})

        return type(self.kind, (getattr(transformers, self.kind), WithoutAbsentParts), {})

    @cached_property
    def processor(self) -> Any:
        class ImagesOnly(self.processor_class()):  # type: ignore[misc]
            @classmethod
            def get_attributes(cls) -> list[str]:
                return ["image_processor", "tokenizer"]  # a video processor would need torchvision

        self.files.require(_IMAGE_SETTINGS, "the image processor")
        ImagesOnly.__name__ = self.kind  # transformers chooses Pixtral's tokenizer by this
        try:
            with self.files.on_disk() as folder:
                return ImagesOnly.from_pretrained(folder, trust_remote_code=False, **self.options)
        except Exception as error:  # a damaged file can raise anything
            raise CheckpointError(f"the image processor in {self.folder} cannot be read: {error}") from error

    @property
    def template_text(self) -> str:
        self._require_template()
        return str(self._template() or "") if self._has_processor else super().template_text

    @property
    def _has_processor(self) -> bool:
        return bool(self.files.glob("*processor_config.json"))

    def chat(self, messages: Messages, reply: bool = True, **variables: Any) -> list[int] | Mapping[str, Any]:
        from zoo.text.images import read_image

        parts = _image_parts(messages)
        if not parts and not self._has_processor:
            return super().chat(messages, reply, **variables)
        images = [read_image(part.get("image", part.get("path", part.get("url")))) for part in parts]
        text, bos = self.render(messages, reply, **variables), self.backend.bos_token
        lacks_bos = not (bos and bos in text)
        if not images:
            return self.backend(text, add_special_tokens=lacks_bos, verbose=False)["input_ids"]
        processor, special = self.processor, lacks_bos and not self.writes_bos
        try:
            return processor(images=[images], text=[text], add_special_tokens=special, return_tensors="pt")
        except (ValueError, LookupError, StopIteration) as error:
            found = text.count(processor.image_token)
            raise ValueError(
                f"the processor refused {len(images)} images with {found} placeholders: {error!r}"
            ) from None

    def render(self, messages: Messages, reply: bool, **variables: Any) -> str:
        """The conversation as a text, with one placeholder for each image."""
        from jinja2 import TemplateError

        self._require_template()
        if not _image_parts(messages) and not self._has_processor:
            return super().render(messages, reply, **variables)
        if not (template := self._template()):
            raise ValueError(f"the processor in {self.folder} has no chat template")
        template = template["default"] if isinstance(template, dict) else template

        def rendered(messages: Messages) -> str:
            return self.backend.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=reply, tokenize=False, **variables
            )

        try:
            text = rendered(messages)
            plain = (message["content"] for message in messages if isinstance(message.get("content"), str))
            if all(content.strip() in text for content in plain):
                return text
            # Some templates read only lists of parts, and drop a plain text without a word.
            return rendered([{**message, "content": content_parts(message)} for message in messages])
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refused the messages: {error}") from None

    def _template(self) -> Any:
        if self.has_new_template:
            return self.backend.chat_template
        return self.processor.chat_template or self.backend.chat_template

    def _require_template(self) -> None:
        super()._require_template()
        if not self.has_new_template:
            self.files.require(["chat_template.json", *_IMAGE_SETTINGS], "a conversation")


def _image_parts(messages: Messages) -> list[Mapping[str, Any]]:
    return [part for message in messages for part in content_parts(message) if part["type"] == "image"]


def content_parts(message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
