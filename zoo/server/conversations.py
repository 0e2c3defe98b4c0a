"""OpenAI's messages as chat templates take them. Nothing is fetched, and no file is opened."""

import base64
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from PIL import Image

from zoo.client.generation.options import ChatOptions
from zoo.server import limits
from zoo.server.bodies import ConversationFields, ImagePart, Json, Message, TextPart, ToolCall
from zoo.server.errors import ApiError, refused
from zoo.text.messages import with_decoded_arguments
from zoo.text.tokenization.images import read_image

Result = TypeVar("Result")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")


def chat_options(body: ConversationFields, template: str) -> ChatOptions:
    if body.add_generation_prompt is body.continue_final_message:
        raise refused("add_generation_prompt", "must be the opposite of continue_final_message")
    variables = dict(body.chat_template_kwargs)
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in template:
            raise refused("reasoning_effort", "has no place in this model's chat template")
        variables["reasoning_effort"] = body.reasoning_effort
    tools = [tool.model_dump(exclude={"function": {"strict"}}, exclude_none=True) for tool in body.tools]
    return {
        "tools": tools,
        "continue_final_message": body.continue_final_message,
        "template_options": variables,
    }


def with_conversation(
    messages: Sequence[Message], template: str, use: Callable[[list[Json]], Result]
) -> Result:
    """`use` the messages with their calls' arguments as objects, or as texts if the template needs those."""
    urls = []
    for message in messages:
        if isinstance(message.content, list):
            urls += [part.image_url.url for part in message.content if isinstance(part, ImagePart)]
    images = iter(_images(urls))
    chat = [_message(message, template, images) for message in messages]
    try:
        return use([with_decoded_arguments(message) for message in chat])
    except ValueError as error:
        if "chat template" in str(error) and any("tool_calls" in message for message in chat):
            with suppress(ValueError):
                return use(chat)
        raise


def _message(given: Message, template: str, images: Iterator[Image.Image]) -> Json:
    if given.content is None and not given.tool_calls:
        raise refused("messages", f"holds one from {given.role!r:.40} with no content")
    content: Any = given.content or ""
    if isinstance(content, list) and all(isinstance(part, TextPart) for part in content):
        content = "\n".join(part.text for part in content)
    elif isinstance(content, list):
        content = [
            part.model_dump() if isinstance(part, TextPart) else {"type": "image", "image": next(images)}
            for part in content
        ]
    role = "system" if given.role == "developer" and "developer" not in template else given.role
    if role not in ("system", "user", "assistant", "tool") and not (role and role in template):
        raise refused("messages", f"holds the role {role!r:.40}, which the chat template does not know")
    reasoning = given.reasoning_content or given.reasoning
    others = {
        "name": given.name,
        "tool_call_id": given.tool_call_id,
        "tool_calls": [_call(call) for call in given.tool_calls],
        # Templates differ in which of these three they read.
        "reasoning_content": reasoning,
        "reasoning": reasoning,
        "thinking": reasoning,
    }
    return {"role": role, "content": content} | {name: value for name, value in others.items() if value}


def _call(call: ToolCall) -> Json:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _images(urls: Sequence[str]) -> list[Image.Image]:
    """The images in data URLs. All their sizes are checked before any is decoded."""
    limits.require_at_most(len(urls), limits.IMAGES, "images", "messages")
    try:
        images = [Image.open(io.BytesIO(_data(url)), formats=_FORMATS) for url in urls]
        pixels = sum(image.width * image.height for image in images)
        limits.require_at_most(pixels, limits.PIXELS, "pixels in its images", "messages")
        return [read_image(image) for image in images]
    except Image.DecompressionBombError:
        raise ApiError(413, f"an image is past the limit of {limits.PIXELS} pixels", "messages") from None
    except (OSError, SyntaxError) as error:
        raise refused("messages", f"holds an image that is not {', '.join(_FORMATS)}: {error}") from None


def _data(url: str) -> bytes:
    head = _DATA_URL.match(url)
    if not head:
        raise refused(
            "image_url", "must be a data URL in base64: this server fetches no URL and reads no file"
        )
    try:
        return base64.b64decode("".join(url[head.end() :].split()), validate=True)
    except ValueError as error:
        raise refused("image_url", f"is not base64: {error}") from None
