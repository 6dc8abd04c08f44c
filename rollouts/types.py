"""The input and output types of the rollout engines."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class SamplingParams:
    """The sample count and the decoding parameters of a request."""

    group_size: int  # the number of samples, which share the prompt
    max_tokens: int
    temperature: float  # 0 is greedy decoding, for which vLLM requires group_size=1
    stop: tuple[str, ...] = ()
    # For evaluation only: the learner's distribution applies none of these.
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    @property
    def filters(self) -> dict[str, float]:
        """The evaluation-only parameters that are set, under the names that inference servers use."""
        values = {"top_k": self.top_k, "top_p": self.top_p, "repetition_penalty": self.repetition_penalty}
        return {name: value for name, value in values.items() if value and (value != 1 or name == "top_k")}


@dataclass(frozen=True)
class Image:
    """An image in a prompt."""

    file: bytes = field(repr=False)  # the content of an image file, such as a PNG
    token_range: range  # the indices of the prompt tokens that represent it


@dataclass(frozen=True)
class Request:
    """A tokenized prompt to sample from."""

    prompt_ids: list[int]
    seed: tuple[int, ...]  # with the sample index, it fixes a sample's random numbers regardless of batching
    images: tuple[Image, ...] = ()


@dataclass
class Completion:
    """One sampled sequence."""

    token_ids: list[int] = field(default_factory=list)  # including the stop token
    logprobs: list[float] = field(default_factory=list)  # one for each token, after temperature scaling
    finished: bool = False  # False if it was truncated at max_tokens
    weight_versions: list[str | None] = field(default_factory=list)  # of the weights that sampled each token


class RequestResult(NamedTuple):
    """All completions of a finished request, in the order of their sample index."""

    request_id: int
    completions: list[Completion]
