"""Tokenization: converting prompts to token ids, and enforcing length limits."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from grpo.config.schema import DataConfig
from grpo.data.chat_template import ChatTemplate
from grpo.data.dataset import UNBOUNDED_SIZE, ProblemDataset
from grpo.data.decoding import decode_with_thinking_markers
from grpo.data.images import IMAGE_MARKER
from grpo.data.problems import Messages, Problem, check_statement
from grpo.data.templates import PromptTemplate, list_template_columns
from grpo.errors import InputError
from rewards import find_open_thinking_tag
from rollouts import Image, Request
from rollouts.model.loading import ModelSource
from rollouts.model.vision import VISION_ARCHITECTURES

log = logging.getLogger(__name__)
ENCODE_BATCH_SIZE = 1024


@dataclass(frozen=True, slots=True)
class Prompt:
    """A problem's prompt as messages or text, as rendered text, and as token ids."""

    problem: Problem
    content: str | Messages  # the prompt as reward functions receive it
    text: str  # after the chat template
    token_ids: list[int]
    images: tuple[Image, ...] = ()

    def build_request(self, *seed: int) -> Request:
        """Return an engine request for this prompt."""
        return Request(self.token_ids, seed, self.images)

    def decode_completion(self, tokenizer: PreTrainedTokenizerBase, token_ids: list[int]) -> str:
        """Decode a completion with its thinking tags, including an opening tag that ends the prompt."""
        return find_open_thinking_tag(self.text) + decode_with_thinking_markers(tokenizer, token_ids)


class PromptEncoder:
    """Renders and tokenizes prompts for one model. Training and evaluation share it, so their token ids match."""

    def __init__(self, template: PromptTemplate, model: ModelSource) -> None:
        self.template, self._chat_template, data = template, ChatTemplate(model), template.data
        self.data, self.model, self.tokenizer = data, model, model.tokenizer
        self.chat = bool(self.tokenizer.chat_template) if data.chat is None else data.chat
        self._reported_kwargs: set[tuple[str, ...]] = set()
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        self._special_tokens = tuple(
            token.content for token in added_tokens if token.special and token.content != IMAGE_MARKER
        )
        bos_id = self.tokenizer.bos_token_id
        self._bos_ids = [bos_id] if self.tokenizer.encode("1")[0] == bos_id else []

    def build_content(self, problem: Problem) -> str | Messages:
        """Return the prompt of `problem` as text or messages, before the chat template."""
        check_statement(problem)
        text = problem.columns.get("prompt")
        if self.data.chat and type(text) is str and not problem.context and text.startswith(self._special_tokens):
            return text  # a chat template has rendered it already
        return self.template.build_content(problem, self.chat)

    def encode_prompts(self, problems: Sequence[Problem]) -> list[Prompt]:
        """Render and tokenize the prompt of each problem."""
        contents = list(map(self.build_content, problems))
        texts = [self.render_content(content, problem) for content, problem in zip(contents, problems, strict=True)]
        prompts = []
        for problem, content, text, token_ids in zip(problems, contents, texts, self.encode_texts(texts), strict=True):
            prompts.append(Prompt(problem, content, text, *self.expand_image_tokens(token_ids, problem)))
        return prompts

    def expand_image_tokens(
        self, token_ids: list[int], problem: Problem, is_last_turn: bool = True
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Expand each image marker to the model's image tokens, and return the token ids and the images.

        Unless `is_last_turn`, the prompt may end before some of the problem's images.
        """
        if not problem.images:
            return token_ids, ()
        if not (vision := self.model.vision):
            raise InputError(
                f"{problem.origin} has an image, which {self.model.name} cannot be shown. The architectures that take "
                f"images are: {', '.join(VISION_ARCHITECTURES)} (such as SmolVLM). To train without images, set the "
                "source's `ignore_images: true`."
            )
        marker_count = token_ids.count(vision.placeholder_id)
        if marker_count > len(problem.images) or (is_last_turn and marker_count < len(problem.images)):
            raise InputError(
                f"{problem.origin} has {len(problem.images)} images, but its prompt has {marker_count} "
                f"{IMAGE_MARKER} markers."
            )
        return vision.expand_placeholders(token_ids, problem.images)

    def bound_image_tokens(self, problems: ProblemDataset) -> Any:
        """Return an upper bound on the image tokens of each problem, with shape [problem_count]."""
        counts = problems.rows["image_count"]
        if counts.any() and not self.model.vision:
            self.expand_image_tokens([], problems[counts.argmax()])  # raises InputError
        return counts * (self.model.vision.max_image_tokens if self.model.vision else 0)

    def bound_template_overhead(self) -> int:
        """Return an upper bound on the tokens that the prompt and chat templates add to a problem."""
        if self.model.has_unembedded_tokens:  # forces every row to be tokenized and checked up front
            return UNBOUNDED_SIZE
        minimal = Problem("data.template", {"problem": "x"})
        return len(self.render_content(self.build_content(minimal), minimal).encode()) + 64

    def bound_template_columns(self, problems: ProblemDataset) -> Any:
        """Return, per problem, an upper bound on the tokens of the other columns that data.template inserts."""
        samples = (sample for profile in problems.profiles for sample in profile.samples)
        count = max(len(list_template_columns(self.data.template, sample)) for sample in samples)
        return UNBOUNDED_SIZE if count and self.template.shots else count * problems.rows["row_size"]

    def render_content(self, content: str | Messages, problem: Problem, is_prompt: bool = True) -> str:
        """Apply the chat template to messages. With `is_prompt`, the text ends where the reply starts or continues."""
        kwargs = self.template.get_kwargs(problem)
        if not isinstance(content, str):
            return self._chat_template.render_messages(content, kwargs, problem.origin, is_prompt)
        if problem.layout and (names := tuple(kwargs)) and names not in self._reported_kwargs:
            self._reported_kwargs.add(names)
            message = "%s is plain text, so these have no effect on it: %s. data.chat=true applies the chat template."
            log.warning(message, problem.origin, ", ".join(names))
        return content

    def encode_texts(self, texts: list[str], add_bos: bool = True) -> list[list[int]]:
        """Tokenize `texts`. With `add_bos`, each starts with exactly one BOS token if the model uses one."""
        prefix = self._bos_ids if add_bos else []
        texts = [text.encode(errors="replace").decode() for text in texts]  # JSON can contain a lone surrogate
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for text, ids in zip(texts, encoded, strict=True):
            self.model.check_token_ids(ids, text)
        return [ids if ids[:1] == prefix else prefix + ids for ids in encoded]


class PromptDataset(Sequence[Prompt]):
    """The prompts that fit in the context with `max_tokens`. A longer one is rejected or dropped, never truncated.

    Prompts are tokenized on access. Only those whose size bound exceeds a limit are also tokenized at construction.
    """

    def __init__(self, problems: ProblemDataset, encoder: PromptEncoder, max_tokens: int) -> None:
        data, context_length = encoder.data, encoder.model.context_length
        limits = {"data.max_prompt_tokens": data.max_prompt_tokens}
        if context_length:
            if max_tokens >= context_length:
                raise InputError(
                    f"max_tokens={max_tokens} leaves no room for a prompt in the model's context of {context_length} "
                    "tokens. Lower max_tokens."
                )
            limits[f"the model's context of {context_length} less max_tokens={max_tokens}"] = (
                context_length - max_tokens
            )
        lengths = problems.rows["statement_size"] * data.template.count("{problem}") + encoder.bound_template_overhead()
        lengths += encoder.bound_image_tokens(problems) + encoder.bound_template_columns(problems)
        unverified = np.flatnonzero(lengths > min(filter(None, [*limits.values(), UNBOUNDED_SIZE])))
        for batch in split_into_batches(np.union1d(unverified, [0]).astype(int)):
            lengths[batch] = [len(prompt.token_ids) for prompt in encoder.encode_prompts(list(problems[batch]))]
        is_kept = apply_length_limits(lengths, lambda index: problems[index].origin, limits, data, "prompts")
        self.problems: ProblemDataset = problems[is_kept]
        self.max_sequence_length = int(lengths[is_kept].max()) + max_tokens  # an upper bound, with the completion
        self._encoder, self.tokenizer = encoder, encoder.tokenizer

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, index: Any) -> Any:
        selected = self.problems[index]
        if isinstance(selected, Problem):
            return self._encoder.encode_prompts([selected])[0]
        return self._encoder.encode_prompts(list(selected))


def split_into_batches(indices: Any) -> list[Any]:
    """Split an index array into batches for the tokenizer."""
    return [indices[start : start + ENCODE_BATCH_SIZE] for start in range(0, len(indices), ENCODE_BATCH_SIZE)]


def apply_length_limits(
    lengths: Any, get_origin: Callable[[int], str], limits: dict[str, int | None], data: DataConfig, item_name: str
) -> Any:
    """Return a boolean mask of the token `lengths` within all `limits`, which are keyed by their description.

    An overlong item raises InputError, unless data.drop_long is set and another item remains.
    """
    limit, cause = min(((limit, cause) for cause, limit in limits.items() if limit), default=(UNBOUNDED_SIZE, ""))
    is_kept = lengths <= limit
    if not is_kept.all():
        index = int(is_kept.argmin())
        message = (
            f"{len(is_kept) - is_kept.sum()} of {len(is_kept)} {item_name} are over the limit of {limit} tokens "
            f"({cause}), such as {get_origin(index)}, with {lengths[index]}."
        )
        if not is_kept.any():
            raise InputError(f"{message} Shorten them, or raise that limit.")
        if not data.drop_long:
            raise InputError(f"{message} To leave them out, set data.drop_long=true.")
        log.warning("%s They are dropped.", message)
    return is_kept
