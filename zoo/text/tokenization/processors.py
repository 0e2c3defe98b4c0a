"""Conversations with images, through the checkpoint's transformers processor."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError
from zoo.text.messages import Messages, content_parts
from zoo.text.tokenization.tokenizer import Tokenizer

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


class ImageTokenizer(Tokenizer):
    """A tokenizer whose conversations may hold images.

    `processor_name` names a class in transformers, and `options` go to its `from_pretrained`.
    `writes_bos` says that this processor itself adds a BOS token to a text that lacks one.
    """

    def __init__(self, folder: Path, processor_name: str, writes_bos: bool = False, **options: Any) -> None:
        super().__init__(folder)
        self.processor_name = processor_name
        self.writes_bos = writes_bos
        self.options = options

    def processor_class(self) -> type:
        """transformers' class, changed to accept None for the parts that zoo does not load."""
        import transformers

        class WithoutAbsentParts(transformers.ProcessorMixin):
            def __init__(self, *parts: Any, **named_parts: Any) -> None:
                present_parts = {name: part for name, part in named_parts.items() if part is not None}
                super().__init__(*parts, **present_parts)

        original = getattr(transformers, self.processor_name)
        return type(self.processor_name, (original, WithoutAbsentParts), {})

    @cached_property
    def processor(self) -> Any:
        class ImagesOnly(self.processor_class()):  # type: ignore[misc]
            @classmethod
            def get_attributes(cls) -> list[str]:
                return ["image_processor", "tokenizer"]  # a video processor would need torchvision

        self.files.require(_PROCESSOR_FILES, "the image processor")
        ImagesOnly.__name__ = self.processor_name  # transformers chooses Pixtral's tokenizer by this name
        try:
            with self.files.on_disk() as folder:
                return ImagesOnly.from_pretrained(folder, trust_remote_code=False, **self.options)
        except Exception as error:  # a damaged file can raise anything
            raise CheckpointError(f"the image processor in {self.folder} cannot be read: {error}") from error

    @property
    def template_text(self) -> str:
        if not self._has_processor_files:
            return super().template_text
        self._require_template_files()
        return str(self._processor_template() or "")

    def chat(self, messages: Messages, reply: bool = True, **variables: Any) -> list[int] | Mapping[str, Any]:
        """A conversation's token ids or, if it has images, the processor's dict of tensors."""
        from zoo.text.tokenization.images import read_image

        if not self._uses_processor(messages):
            return super().chat(messages, reply, **variables)
        images = [read_image(source) for source in _image_sources(messages)]
        text = self.render(messages, reply, **variables)
        bos = self.backend.bos_token
        lacks_bos = not bos or bos not in text
        if not images:
            return self.backend(text, add_special_tokens=lacks_bos, verbose=False)["input_ids"]

        processor = self.processor
        adds_bos = lacks_bos and not self.writes_bos
        try:
            return processor(images=[images], text=[text], add_special_tokens=adds_bos, return_tensors="pt")
        except (ValueError, LookupError, StopIteration) as error:
            placeholders = text.count(processor.image_token)
            raise ValueError(
                f"the processor refused {len(images)} images with {placeholders} placeholders: {error!r}"
            ) from None

    def render(self, messages: Messages, reply: bool, **variables: Any) -> str:
        """The conversation as a text, with one placeholder for each image."""
        if not self._uses_processor(messages):
            return super().render(messages, reply, **variables)
        self._require_template_files()
        template = self._processor_template()
        if not template:
            raise ValueError(f"the processor in {self.folder} has no chat template")
        if isinstance(template, dict):
            template = template["default"]

        text = self._apply_template(messages, reply, variables, chat_template=template)
        contents = [message.get("content") for message in messages]
        if all(content.strip() in text for content in contents if isinstance(content, str)):
            return text
        # Some templates read only lists of parts, and silently drop a content that is a string.
        in_parts = [{**message, "content": content_parts(message)} for message in messages]
        return self._apply_template(in_parts, reply, variables, chat_template=template)

    @property
    def _has_processor_files(self) -> bool:
        return bool(self.files.glob("*processor_config.json"))

    def _uses_processor(self, messages: Messages) -> bool:
        """A checkpoint with no processor can still chat without images, through its tokenizer's template."""
        return bool(_image_sources(messages)) or self._has_processor_files

    def _processor_template(self) -> Any:
        """The processor's template, unless it has none or the program has given the tokenizer another."""
        if self.has_new_template:
            return self.backend.chat_template
        return self.processor.chat_template or self.backend.chat_template

    def _require_template_files(self) -> None:
        super()._require_template_files()
        if not self.has_new_template:
            self.files.require(["chat_template.json", *_PROCESSOR_FILES], "a conversation")


def _image_sources(messages: Messages) -> list[Any]:
    """What each image part gives as its image, in order. None stands for a part that gives nothing."""
    sources = []
    for message in messages:
        for part in content_parts(message):
            if part["type"] == "image":
                keys = [key for key in ("image", "path", "url") if key in part]
                sources.append(part[keys[0]] if keys else None)
    return sources
