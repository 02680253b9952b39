"""The bodies of OpenAI's requests, with the fields that vLLM adds to them."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from logitpack.errors import InputError
from logitpack.model import Model
from logitpack.serving.replies import HTTPError
from logitpack.serving.requests import (
    Prompts,
    RequestBody,
    RequestHandle,
    SamplingRequest,
    check_size,
    checked_token_ids,
)
from logitpack.text.chat import Chat, parse_chat
from logitpack.text.inputs import truncation_side_of

_MAX_DETOKENIZED = 2**18  # Decoding holds the GIL, so it gets at most this many tokens.
# No value of these changes an answer.
_IGNORED = frozenset(
    {
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("parallel_tool_calls", "request_id", "priority"),
    }
)
# Clients send these unasked. A route that lacks one takes it with the value that turns it off.
_OFF: dict[str, Any] = {
    "suffix": "",
    "tools": [],
    "functions": [],
    "tool_choice": "none",
    "function_call": "none",
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "echo": False,
    "num_beams": 1,
    "use_beam_search": False,
    "min_tokens": 0,
    "ignore_eos": False,
    "bad_words": [],
    "include_stop_str_in_output": False,
}


class OpenAIRequest(RequestBody):
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    @model_validator(mode="before")
    @classmethod
    def _without_harmless_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        off = (given.keys() & _OFF.keys()) - cls.model_fields.keys()
        for name in sorted(off):
            if given[name] not in (None, _OFF[name]):
                raise HTTPError(400, f"{name}: this server lacks that option; leave it out", name)
        for name in off | (given.keys() & _IGNORED):
            del given[name]
        return given


class PromptOptions(OpenAIRequest):
    """How a prompt becomes ids."""

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _fits(cls, count: int, info: ValidationInfo[Model]) -> int:
        limit = info.context.max_length
        if not count or count > limit:
            raise ValueError(f"give 1 to {limit}, the model's max_length, or -1 for all that fit")
        return count

    def encoding(self, room: int, side: Literal["left", "right"]) -> dict[str, Any]:
        """The options of `Model.encode`, if `room` tokens fit and the route cuts on `side`."""
        options: dict[str, Any] = {"add_special_tokens": self.add_special_tokens}
        if count := self.truncate_prompt_tokens:
            options["truncate_to"] = max(room, 1) if count == -1 else count
            options["truncation_side"] = self.truncation_side or side
        return options

    def pooling_options(self, handle: RequestHandle) -> dict[str, Any]:
        """`encoding` for the routes that embed, rerank and classify. It fills in their defaults."""
        model, truncates = handle.model, handle.state.settings.truncates
        if truncates and self.truncate_prompt_tokens is None:
            self.truncate_prompt_tokens = -1
        if truncates or model.is_encoder:
            self.truncation_side = self.truncation_side or truncation_side_of(model.tokenizer)
        return self.encoding(model.max_length, "right")


class ChatOptions(PromptOptions):
    """How messages become text."""

    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    documents: list[dict[str, str]] = Field([], fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _has_one_ending(self) -> Self:
        for name in ("add_generation_prompt", "continue_final_message"):
            # vLLM passes both on to transformers, so its clients may put them in either place.
            if isinstance(self.chat_template_kwargs.get(name), bool):
                setattr(self, name, self.chat_template_kwargs.pop(name))
        if self.add_generation_prompt and self.continue_final_message:
            raise HTTPError(
                400,
                "continue_final_message: it cannot be true together with add_generation_prompt; "
                "set that to false",
                "continue_final_message",
            )
        return self

    @property
    def template_option(self) -> str | None:
        """The name of one that is set, if any is."""
        names = ChatOptions.model_fields.keys() - PromptOptions.model_fields.keys()
        return min((name for name in names if getattr(self, name)), default=None)

    def check_one_form(self, field: str, has_field: bool, has_messages: bool) -> None:
        """For a route that takes either messages or the text in `field`."""
        if has_field == has_messages:
            raise HTTPError(400, f"{field}: give either {field} or messages", field)
        if has_field and (name := self.template_option):
            raise HTTPError(400, f"{name}: it applies only to messages; leave it out", name)

    def chat(self, messages: Any, model: Model) -> Chat:
        is_cut = bool(self.truncate_prompt_tokens)
        if isinstance(messages, list) and len(messages) > model.max_length and not is_cut:
            raise HTTPError(
                400,
                f"the chat has {len(messages)} messages, too many for the model's maximum context "
                f"length, its max_length of {model.max_length}; send fewer, or raise --max-length",
                "messages",
            )
        kwargs = (
            {"documents": self.documents} if self.documents else {}
        ) | self.chat_template_kwargs
        parts = {"messages": messages, "tools": self.tools, "chat_template_kwargs": kwargs}
        try:
            chat = parse_chat(parts)
        except InputError as error:
            raise HTTPError(400, f"messages: {error}", "messages") from None
        check_size("messages", chat.messages, model)  # Tool calls may have been JSON text.
        if self.continue_final_message:
            return replace(chat, ending="open")
        if self.add_generation_prompt is not None:
            return replace(chat, ending="reply" if self.add_generation_prompt else "closed")
        return chat


class StreamOptions(RequestBody):
    """Clients add options of their own here, and none of them changes an answer."""

    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class GenerationRequest(SamplingRequest, PromptOptions):
    """What both completion routes take."""

    alternatives_field: ClassVar[str] = "logprobs"

    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_construct()
    max_new_tokens: int | None = Field(None, ge=0)  # lm-eval passes it on from some tasks.
    prompt_logprobs: int | None = Field(None, ge=-1)  # -1 stands for the whole vocabulary.
    logprob_token_ids: list[int] = Field([], max_length=256, fail_fast=True)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens `logprobs` lists, or None without `logprobs`."""
        raise NotImplementedError

    @field_validator("logprob_token_ids")
    @classmethod
    def _distinct_ids(cls, ids: list[int], info: ValidationInfo[Model]) -> list[int]:
        return list(dict.fromkeys(checked_token_ids(ids, info.context.vocab_size)))

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if self.stream and self.prompt_logprobs:
            message = "prompt_logprobs: a stream cannot list alternatives; set stream to false"
            raise HTTPError(400, message, "prompt_logprobs")
        if self.logprob_token_ids and self.alternatives is None:
            raise HTTPError(400, "logprob_token_ids: set logprobs as well", "logprob_token_ids")
        return self


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)
    best_of: int = 1  # Clients send it unasked, so it is taken where it changes nothing.

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.best_of not in (1, self.n):
            raise HTTPError(400, "best_of: ask for n samples and choose among them", "best_of")
        if self.max_new_tokens is not None:
            self.max_tokens = self.max_new_tokens
        if self.logprob_token_ids and not self.max_tokens:
            message = "logprob_token_ids: they apply to new tokens; set max_tokens to 1 or more"
            raise HTTPError(400, message, "logprob_token_ids")
        return self


class ChatCompletionRequest(GenerationRequest, ChatOptions):
    alternatives_field: ClassVar[str] = "top_logprobs"

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    tool_choice: str | dict[str, Any] = "auto"
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_new_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise HTTPError(400, "top_logprobs: set logprobs to true as well", "top_logprobs")
        if self.tool_choice != "none" and (self.tools or self.tool_choice != "auto"):
            raise HTTPError(
                400,
                'tools: this server does not parse calls out of a reply; set tool_choice to "none" '
                "to put the tools in the prompt and get the reply as text",
                "tools",
            )
        self.max_tokens = self.max_new_tokens or self.max_completion_tokens or self.max_tokens
        return self


class PoolingRequest(ChatOptions):
    """What the routes that embed and classify take."""

    input: Prompts = Field([])
    messages: list[Any] = Field([])  # It is one chat, or a list of chats.

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.check_one_form("input", bool(self.input), bool(self.messages))
        if self.messages and not isinstance(self.messages[0], list):
            self.messages = [self.messages]
        return self

    @property
    def field(self) -> str:
        return "input" if self.input else "messages"

    def chats(self, model: Model) -> list[Chat | str]:
        """MTEB sends each text as a user's message. With no template, that means only the text."""
        chats = [self.chat(messages, model) for messages in self.messages]
        if getattr(model.tokenizer, "chat_template", None) or self.template_option:
            return list(chats)
        return [
            chat.messages[0]["content"] if [m["role"] for m in chat.messages] == ["user"] else chat
            for chat in chats
        ]


class EmbeddingRequest(PoolingRequest):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class TokenizeRequest(ChatOptions):
    prompt: str | None = None
    messages: list[dict[str, Any]] = Field([], fail_fast=True)
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.check_one_form("prompt", self.prompt is not None, bool(self.messages))
        if self.truncate_prompt_tokens:
            message = "truncate_prompt_tokens: this route gives all tokens; leave it out"
            raise HTTPError(400, message, "truncate_prompt_tokens")
        if self.add_special_tokens is None:
            self.add_special_tokens = not self.messages
        return self


class DetokenizeRequest(OpenAIRequest):
    tokens: list[int] = Field(fail_fast=True)

    @field_validator("tokens", mode="before")
    @classmethod
    def _counted(cls, tokens: Any, info: ValidationInfo[Model]) -> Any:
        most = max(_MAX_DETOKENIZED, info.context.max_length + 1)
        if isinstance(tokens, list) and len(tokens) > most:
            raise HTTPError(413, f"tokens: send at most {most} at once", "tokens")
        return tokens
