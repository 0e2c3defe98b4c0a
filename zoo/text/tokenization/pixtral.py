"""Pixtral's prompts. transformers' own processor for them cannot be imported without torchvision."""

from pathlib import Path
from typing import Any

from zoo.text.tokenization.processors import ImageTokenizer


class PixtralTokenizer(ImageTokenizer):
    """An image becomes rows of placeholders, with one for each square of `token_side` pixels."""

    def __init__(self, folder: Path, processor_name: str, token_side: int) -> None:
        super().__init__(folder, processor_name)
        self.token_side = token_side

    def processor_class(self) -> type:
        from transformers import ProcessorMixin

        token_side = self.token_side

        class RowsProcessor(ProcessorMixin):
            def __init__(
                self,
                image_processor: Any,
                tokenizer: Any,
                chat_template: Any = None,
                image_token: str = "[IMG]",
                image_break_token: str = "[IMG_BREAK]",
                image_end_token: str = "[IMG_END]",
            ) -> None:
                super().__init__(image_processor, tokenizer, chat_template=chat_template)
                self.image_token = image_token
                self.image_break_token = image_break_token
                self.image_end_token = image_end_token

            def __call__(self, images: Any, text: list[str], **options: Any) -> Any:  # type: ignore[override]
                image_inputs = self.image_processor(images, patch_size=token_side, return_tensors="pt")
                prompt, *following_texts = text[0].split(self.image_token)
                for size, following_text in zip(image_inputs["image_sizes"], following_texts, strict=True):
                    prompt += self._placeholders(*size) + following_text
                return {**self.tokenizer([prompt], **options), **image_inputs}

            def _placeholders(self, height: int, width: int) -> str:
                row = self.image_token * int(width // token_side)
                rows = [row] * int(height // token_side)
                return self.image_break_token.join(rows) + self.image_end_token

        return RowsProcessor
