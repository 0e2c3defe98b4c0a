"""The fields that each route follows. Any other is refused by name, unless it is null."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from zoo.server import limits
from zoo.server.errors import ApiError, refused

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Body(Fields):
    model: str = ""
    user: str = ""  # asks for nothing

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            given = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            raise _first_fault(errors, given) from None


def _first_fault(errors: ValidationError, given: Any) -> ApiError:
    """Of a value that may have several forms, the fault that lies deepest is in the form that was meant."""

    def importance(fault: Any) -> tuple[bool, int]:
        return fault["type"] == "extra_forbidden", len(_path(fault, given))

    fault = max(errors.errors(include_url=False, include_input=False), key=importance)
    field = ".".join(_path(fault, given))[:200]
    reasons = {"extra_forbidden": "is a field that this server does not follow", "missing": "is missing"}
    return refused(field, reasons.get(fault["type"], f"is wrong: {fault['msg']}"))


def _path(fault: Any, given: Any) -> list[str]:
    """Where a fault lies in the body. pydantic's own path has the names of types too."""
    path = []
    for step in fault["loc"]:
        is_key = isinstance(given, dict) and step in given
        is_index = isinstance(given, list) and isinstance(step, int)
        if is_key or is_index:
            path.append(str(step))
            given = given[step]
    return [*path, fault["loc"][-1]] if fault["type"] == "missing" else path


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Schema(Fields):
    name: str = ""
    description: str = ""
    schema_: Json = Field(alias="schema")
    strict: bool = True  # a schema is always held to


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class StructuredOutputs(Fields):
    """vLLM's names for the constraints."""

    json_: Json | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class GenerationBody(Body):
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] = []
    logit_bias: dict[str, float] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None


class CompletionBody(GenerationBody):
    prompt: Any  # checked by the model, at less cost
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Count | None = None


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "high"] = "auto"


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(Fields):
    name: str
    arguments: str | Json
    parsed_arguments: Any = None  # the openai client's own copy


class ToolCall(Fields):
    id: str = ""
    index: int = 0
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    role: str
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    parsed: Any = None  # the openai client's own copy


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class FunctionName(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class ConversationFields(Fields):
    tools: list[Tool] = []
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None


class ChatBody(GenerationBody, ConversationFields):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    # These ask for nothing, or for what happens anyway.
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = []


class EmbeddingBody(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None
    truncate: bool | Count | None = None


class Document(Fields):
    text: str


class RerankBody(Body):
    query: str
    documents: Annotated[list[str | Document], Field(min_length=1)]
    top_n: Count | None = None
    return_documents: bool = True
    truncate: bool | Count | None = None


class TokenizeBody(Body, ConversationFields):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Annotated[list[Message], Field(min_length=1)] | None = None


class DetokenizeBody(Body):
    tokens: list[int]


def prompts_in(value: Any, field: str) -> list[Any]:
    """The prompts in a text, a list of token ids, or a list of either."""
    is_list_of_ids = isinstance(value, list) and value and isinstance(value[0], int)
    if isinstance(value, str) or is_list_of_ids:
        return [value]
    if not isinstance(value, list) or not value or not all(map(_is_prompt, value)):
        raise refused(field, "must be a text, a list of token ids, or a list of either that is not empty")
    return value


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))
