"""The schema and the limits of the body of POST /api/solve."""

from typing import Annotated

from pydantic import ConfigDict, Field, ValidationError, field_validator

from grpo.config.fields import ConfigSection, NonNegativeFloat, NonNegativeInt, PositiveInt
from grpo.errors import InputError
from rewards import get_gold_error

MAX_BODY_BYTES = 2**23  # fits a base64-encoded image of 5 MiB
MAX_PROBLEM_CHARACTERS = 8000
MAX_EXPECTED_CHARACTERS = 500
MAX_TOKENS = 8192  # of a completion, unless the model's default max_tokens is higher


class SolveRequest(ConfigSection):
    """The JSON body of POST /api/solve."""

    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)
    problem: Annotated[str, Field(min_length=1, max_length=MAX_PROBLEM_CHARACTERS)]
    model: str | None = None
    expected: Annotated[str, Field(max_length=MAX_EXPECTED_CHARACTERS)] | None = None
    image: Annotated[str, Field(pattern="^data:")] | None = None  # never a file path or a remote URL
    max_tokens: PositiveInt | None = None
    temperature: Annotated[NonNegativeFloat, Field(le=2)] | None = None
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] | None = None
    stream: bool = False

    @field_validator("expected")
    @classmethod
    def _validate_expected(cls, expected: str | None) -> str | None:
        if expected and (error := get_gold_error(expected)):
            raise ValueError(error)
        return expected or None


def parse_request_body(body: bytes) -> SolveRequest:
    """Parse and validate `body`. Raises `InputError` with the first invalid field."""
    try:
        return SolveRequest.model_validate_json(body)
    except ValidationError as error:
        detail = error.errors()[0]
        field_name = detail["loc"][0] if detail["loc"] else "The body"
        raise InputError(f"{field_name}: {detail['msg'].removeprefix('Value error, ')}.") from None
