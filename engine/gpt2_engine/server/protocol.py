"""The bodies of requests. Types are checked here; ranges and token ids by the engine."""

from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, model_validator

Count: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]
Positive: TypeAlias = Annotated[int, Field(ge=1, lt=2**63)]
Ids: TypeAlias = Annotated[list[int], Field(fail_fast=True)]


class Body(BaseModel):
    """Unknown fields are ignored, since clients send their own, and null means absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


class StreamOptions(Body):
    include_usage: bool = False


class CompletionBody(Body):
    model: str = Field("", description="Any name: the server has one model, which the reply names.")
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]] = ""
    max_tokens: Count = 16
    temperature: float = 1.0
    top_p: float = 1.0
    n: Positive = 1
    best_of: Positive | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: SkipValidation[str | list[str]] = []
    echo: bool = False
    logprobs: Count | None = None
    logit_bias: SkipValidation[dict[str, float]] = {}
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    suffix: str = Field("", description="Must be empty: GPT-2 cannot fill in the middle.")

    top_k: int = Field(0, ge=-1, description="0 and -1 turn it off.")
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: Count = 0
    min_tokens: Count = 0
    stop_token_ids: Ids = []
    ignore_eos: bool = False


class TokenizeBody(Body):
    prompt: str


class DetokenizeBody(Body):
    tokens: Ids


def documented(body: type[Body]) -> dict[str, Any]:
    """The OpenAPI entry for a route that reads its own body."""
    schema = body.model_json_schema()
    nested = schema.pop("$defs", {})
    for name, field in schema["properties"].items():
        if "$ref" in field:  # it would point into the schema's own root, which OpenAPI does not keep
            schema["properties"][name] = nested[field["$ref"].rpartition("/")[2]]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
