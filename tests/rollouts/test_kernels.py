"""The GPU code paths, run on a CPU with stubs for the three calls that need CUDA."""

from functools import cache, partial
from itertools import pairwise

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from grpo.learner.micro_batching import accumulate_micro_batch_gradients
from rollouts.local.cuda_graphs import CudaGraphRunner
from rollouts.model import kernel_dispatch, lm_head, varlen_attention
from rollouts.model.attention import AttentionLayer
from rollouts.model.packed_layout import PackedLayout
from tests.helpers.engines import MIXED_REQUESTS, assert_same_completions, generate_alone, generate_staggered
from tests.helpers.models import (
    VOCABULARY,
    compute_policy_logprobs,
    generate_completions,
    make_engine,
    make_learner,
    make_random_groups,
    make_rewarded_groups,
    save_model,
)
from tests.helpers.reference import assert_matches_reference


def compute_varlen_attention(
    query, key, value, query_starts, key_starts, max_query_length, max_key_length, *, scale, window_size, **_
):
    """A reference implementation of FlashAttention's variable-length kernel, from its documentation."""
    outputs = []
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        q, k, v = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        assert 0 < len(q) <= max_query_length and len(k) <= max_key_length
        distances = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        is_visible = (distances >= -window_size[1]) & ((distances <= window_size[0]) | (window_size[0] < 0))
        heads_first = (states.transpose(0, 1) for states in (q, k, v))
        output = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_visible, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def trace_step(self, step, inputs):
    """Like a CUDA graph, an FX trace fixes Python values and tensor addresses, and cannot read tensor values."""
    step(*inputs)
    traced = make_fx(lambda tensors: step(*tensors))(inputs)
    return lambda: traced(inputs)


@pytest.fixture
def simulated_gpu(monkeypatch):
    monkeypatch.setattr(kernel_dispatch, "KERNEL_DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(varlen_attention, "varlen_attn", compute_varlen_attention)
    monkeypatch.setattr(CudaGraphRunner, "_capture_graph", trace_step)
    monkeypatch.setattr(lm_head, "_compile_kernel", lambda *_: lm_head._compute_logprobs_and_gradients)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma2"])
def test_varlen_attention_gradient_matches_reference(tiny, simulated_gpu, monkeypatch, architecture):
    assert make_learner(tiny(architecture), **{"model.dtype": "bfloat16"}).policy.fused_attention
    monkeypatch.setattr("grpo.learner.policy.has_fused_attention", lambda *_: True)  # in fp32, for a tight tolerance
    assert_matches_reference(tiny(architecture), make_random_groups(1, common_start=7), 0.1, lora=None)


def test_torch_varlen_kernel_accepts_our_arguments():
    with FakeTensorMode():
        query, key = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(9, 2, 3, 64), (9, 2, 64)])
        layout = PackedLayout([([1] * 4, [[1] * 2, [1] * 3])], query.device, fused=True)
        assert layout.compute_attention(AttentionLayer(0, 0.1, 5, None, 0.0), query, key, key).shape == query.shape


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_lm_head_is_not_recompiled_after_its_self_test(tmp_path, monkeypatch, device):
    """With padding rows in the head, chunks of every size, and more models than Dynamo's limit of 8 graphs."""
    path = save_model(tmp_path, "gemma2", vocab_size=len(VOCABULARY) + 100)
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    monkeypatch.setattr(lm_head, "_compile_kernel", cache(lm_head._compile_kernel.__wrapped__))
    monkeypatch.setattr(kernel_dispatch, "KERNEL_DEVICE_TYPES", {device})
    monkeypatch.setattr("grpo.learner.policy.has_fused_attention", lambda *_: False)
    monkeypatch.setitem(lm_head.CHUNK_LOGITS, device, 64 * 7)
    monkeypatch.setattr(kernel_dispatch, "HEAD_TRIAL_TOKENS", 7)
    for count, temperature in enumerate([0.6, 0.7, 0.8, 0.9, 1.0], 1):
        settings = {"model": {"device": device, "dtype": "bfloat16"}, "rollout.temperature": temperature}
        learner = make_learner(path, lora=None, algorithm={"beta": 0.1}, **settings)
        assert learner.policy.fused_head and counter.frame_count == 2 * count
        learner.update(make_random_groups(count))
        for length in (1, 2, 8):
            compute_policy_logprobs(learner.policy, [4], [5] * length)
            with learner.policy.use_raw_logits():
                compute_policy_logprobs(learner.policy, [4], [5] * length)
        assert counter.frame_count == 2 * count


def test_compiled_lm_head_gradient_matches_reference(tiny, monkeypatch):
    monkeypatch.setattr(kernel_dispatch, "KERNEL_DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr(lm_head, "_compile_kernel", cache(lm_head._compile_kernel.__wrapped__))
    assert make_learner(tiny("gemma2"), **{"rollout.temperature": 0.8}).policy.fused_head
    assert_matches_reference(tiny("gemma2"), make_random_groups(1), lora=None)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_graph_replay_matches_eager_decoding(tiny, request, architecture):
    prompts = [[5, 6, 7 + n][: 1 + n % 3] + [9] * n for n in range(9)]
    eager = make_engine(tiny(architecture), max_rows=20)
    request.getfixturevalue("simulated_gpu")
    graphed = make_engine(tiny(architecture), max_rows=20)
    assert graphed.uses_cuda_graphs and not eager.uses_cuda_graphs
    captured = []
    for _ in range(3):  # the cache grows in the first call, and the third replays the graphs of the second
        assert_same_completions(*(generate_completions(each, prompts, 5, 40) for each in (graphed, eager)))
        captured.append([replay for _, replay in graphed._batcher._cache._graph_runner._captured.values()])
    assert len(captured[1]) == 2 and captured[1] == captured[2]
    assert_same_completions(generate_staggered(graphed, MIXED_REQUESTS, 2), generate_alone(eager, MIXED_REQUESTS))


def test_incorrect_or_failing_kernel_is_disabled(tiny, simulated_gpu, monkeypatch, caplog):
    monkeypatch.setattr(
        varlen_attention, "varlen_attn", lambda *a, **k: compute_varlen_attention(*a, **k | {"window_size": (-1, 1)})
    )
    monkeypatch.setattr(lm_head, "_compile_kernel", lambda *_: 1 / 0)
    monkeypatch.setattr(CudaGraphRunner, "_capture_graph", lambda self, step, inputs: step(*inputs).clone)
    policy = make_learner(tiny(), **{"model.dtype": "bfloat16"}).policy
    assert not (policy.fused_attention or policy.fused_head or make_engine(tiny()).uses_cuda_graphs)
    for message in (
        "attention, as its results differ",
        "head, as it fails here (ZeroDiv",
        "graphs, as its results differ",
    ):
        assert message in caplog.text


def test_environment_variable_disables_the_kernels(tiny, simulated_gpu, monkeypatch):
    monkeypatch.setenv("GRPO_PLAIN_KERNELS", "1")
    assert not make_learner(tiny()).policy.fused_head and not make_engine(tiny()).uses_cuda_graphs


class SyncCounter(TorchDispatchMode):
    """Counts the operations that would synchronize the host with a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        is_synchronizing = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if operation is torch.ops.aten.index.Tensor:  # only boolean indices make its output shape dynamic
            is_synchronizing = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if is_synchronizing:
            self.count += 1
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("algorithm", ["grpo", "gspo", "cispo", {"name": "ppo", "critic": "shared"}])
def test_micro_batches_do_not_synchronize_with_the_device(tiny, monkeypatch, algorithm):
    learner = make_learner(tiny(), algorithm=algorithm, **{"train.token_budget": 30})
    learner.policy.fused_attention = True
    monkeypatch.setattr(varlen_attention, "varlen_attn", lambda query, *_, **__: query)
    learner.assign_advantages(groups := make_rewarded_groups(0))
    plan, counts = learner.batch_builder.build_micro_batches(groups), []
    for micro_batches in (plan[:1], plan):
        with SyncCounter() as counter:
            accumulate_micro_batch_gradients(learner.optimizer, micro_batches, learner._compute_losses)
        counts.append(counter.count)
    assert len(plan) > 2 and counts[0] == counts[1] > 0  # only the metrics, after the last micro-batch


@pytest.mark.gpu
def test_gpu_enables_every_kernel(tiny):
    policy = make_learner(tiny("qwen3"), **{"model.device": "cuda", "model.dtype": "bfloat16"}).policy
    assert policy.fused_attention and policy.fused_head and make_engine(tiny("qwen3"), device="cuda").uses_cuda_graphs


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.02)])
def test_attention_is_accurate_with_large_qwen2_key_biases(tmp_path, dtype, tolerance):
    """A bias in the slowest rotary pair adds thousands to every score, which the softmax must cancel."""

    def add_large_biases(model):
        for layer in model.model.layers:
            for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj):
                linear.weight.view(-1, 8, 32)[:, 3::4], linear.bias.view(-1, 8)[:, 3] = 0, 192

    rope = {"rope_type": "default", "rope_theta": 1e12}
    path = save_model(tmp_path, "qwen2", add_large_biases, rope_parameters=rope)
    ((sample,),) = generate_completions(make_engine(path, dtype), [list(range(4, 30))], max_tokens=20)
    exact, learner = (
        compute_policy_logprobs(
            make_learner(path, **{"model.dtype": each}).policy, list(range(4, 30)), sample.token_ids
        )
        for each in ("float32", dtype)
    )
    for logprobs in (sample.logprobs, learner):
        assert (torch.tensor(logprobs) - torch.tensor(exact)).abs().mean() < tolerance
