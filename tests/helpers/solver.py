"""A solver server on loopback, and a stub engine that generates a given text."""

import threading
import time
from contextlib import contextmanager
from itertools import count

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo.solver.model_specs import resolve_model_specs
from grpo.solver.models import load_solvers
from grpo.solver.server import create_listener, serve_in_background
from rollouts import Completion, RequestResult


def load_test_solvers(*names, trust=False, **overrides):
    overrides = {"model.device": "cpu", "model.dtype": "float32"} | overrides
    return load_solvers(resolve_model_specs(list(map(str, names)), None, list(overrides.items()), trust))


@contextmanager
def start_solver_server(solvers, host_names=()):
    with create_listener("127.0.0.1", 0) as listener, serve_in_background(solvers, listener, host_names) as address:
        yield address


class StubEngine:
    """Generates all of `token_ids` in its first step, and finishes its requests once `may_finish` is set."""

    def __init__(self, token_ids):
        self.pending_ids, self.may_finish = set(), threading.Event()
        self._token_ids, self._request_ids = token_ids, count()

    def submit_request(self, request, sampling):
        self.pending_ids.add(request_id := next(self._request_ids))
        return request_id

    def poll_results(self, block):
        if not self.may_finish.wait(0.01):
            return []
        finished_ids, self.pending_ids = self.pending_ids, set()
        completion = Completion(self._token_ids, [0.0] * len(self._token_ids), True)
        return [RequestResult(request_id, [completion]) for request_id in finished_ids]

    def peek_completions(self, request_id):
        return [Completion(self._token_ids)] if request_id in self.pending_ids else []

    def abort_request(self, request_id):
        self.pending_ids.discard(request_id)


def make_byte_tokenizer():
    """Return a tokenizer that round-trips any text."""
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def stub_generation(monkeypatch, solver, text):
    """Make `solver` generate `text`. Its requests finish only after the returned event is set."""
    monkeypatch.setattr(solver, "tokenizer", make_byte_tokenizer())
    monkeypatch.setattr(solver, "engine", StubEngine(solver.tokenizer.encode(text)))
    return solver.engine.may_finish


def wait_until(condition):
    """Poll `condition` until it is true. The timeout only keeps a failing test from hanging."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def build_injection_texts(url):
    """Return HTML injection attempts. Each contains `canary`, which must stay visible. `url` is the test's server."""
    script = "window.canary=1"
    return [
        f"<script>{script}</script>",
        f'<img src="{url}/a.png" onerror="{script}">',
        f"<div>\n<svg onload={script}></svg>\n</div>",
        f"[canary](javascript:{script})",
        f"<javascript:{script}>",
        f"![canary]({url}/b.png)",
        f"![canary][1]\n\n[1]: {url}/c.png",
        f'```"><script>{script}</script>\ncanary\n```',
        f"| a |\n|:-:|\n| <script>{script}</script> |",
        rf"$\text{{<script>{script}</script>}}$",
        rf"$\text{{</math><img src=x onerror={script}>}}$",
        rf"$\text{{&lt;script&gt;{script}&lt;/script&gt;}}$",
        rf"$\unicode{{x3c}}\text{{img src=x onerror={script}}}\unicode{{x3e}}$",
        rf"$\href{{javascript:{script}}}{{\text{{canary}}}}$",
        rf"$\style{{background:url({url}/d.png)}}{{\text{{canary}}}}$",
        r"$\class{final}{\text{canary}} \color{red}{x}$",
        rf'$\hspace{{1em" onclick="{script}}}\text{{canary}}$',
        rf"$\frac{{canary}}{{<script>{script}</script>$",
        r"$$\left( canary ^^ \end{matrix}$$",
        r"$\def\a{\a\a}\a canary$",
        "$" + "{" * 900 + r"\text{canary}" + "}" * 900 + "$",
        rf"\boxed{{\text{{<img src=x onerror={script}>}}}}",
    ]
