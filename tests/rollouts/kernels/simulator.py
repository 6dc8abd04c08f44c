"""Run Triton kernels on CPU tensors under Triton's interpreter, and compile each launch for GPUs that are absent.

TRITON_INTERPRET=1 selects the interpreter when Triton is imported, which would rule out compiling in the same process.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

# Maximum shared memory of a thread block, by compute capability. That of sm_80 is the limit of sm_86 and sm_89.
SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024}


class TritonSimulator:
    """Replaces every kernel launch until `monkeypatch` is undone."""

    def __init__(self, monkeypatch, compiles=True):
        pytest.importorskip("triton")
        import triton.language as tl
        from triton.backends.compiler import GPUTarget
        from triton.runtime import interpreter, jit

        self.compiles = compiles  # whether a launch is also compiled, which takes about a second per specialization
        self.launches = []  # kernel names
        self.binaries = {}  # Triton's CompiledKernel by its hash: one for each specialization and target
        compile_kernel, get_interpreted = jit.JITFunction.run, cache(interpreter.InterpretedFunction)

        def run(kernel, *arguments, grid, warmup, **options):
            self.launches.append(kernel.__name__)
            for capability in SHARED_MEMORY_BYTES if self.compiles else ():
                target = GPUTarget("cuda", capability, 32)
                driver = SimpleNamespace(
                    get_current_device=lambda target=target: target,
                    get_current_target=lambda target=target: target,
                    get_current_stream=lambda device: None,
                )
                with monkeypatch.context() as patch:
                    patch.setattr(jit, "driver", SimpleNamespace(active=driver))
                    binary = compile_kernel(kernel, *arguments, grid=grid, warmup=True, **options)
                assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY_BYTES[capability]
                self.binaries[binary.hash] = binary
            scope = interpreter._patch_lang(tl.sum.fn)  # the builtins that Triton's standard library calls
            try:
                with np.errstate(all="ignore"):  # masked lanes may overflow
                    get_interpreted(kernel.fn).run(*arguments, grid=grid, warmup=False, **options)
            finally:
                scope.restore()

        def call(kernel, *arguments, **options):
            return get_interpreted(kernel.fn).rewrite()(*arguments, **options)

        # The interpreter stores bf16 as uint16. It truncates when it casts to bf16, and multiplies the integers in dot.
        builder = interpreter.InterpreterBuilder
        cast, dot = builder.cast_impl, builder.create_dot

        def cast_with_rounding(self, source, target_type):
            if (source.dtype.scalar, target_type.scalar) == (tl.float32, tl.bfloat16):
                bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
                return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)
            return cast(self, source, target_type)

        def dot_in_fp32(self, left, right, *arguments):
            left, right = (cast(self, x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (left, right))
            return dot(self, left, right, *arguments)

        monkeypatch.setattr(builder, "cast_impl", cast_with_rounding)
        monkeypatch.setattr(builder, "create_dot", dot_in_fp32)
        monkeypatch.setattr(jit.JITFunction, "run", run)
        monkeypatch.setattr(jit.JITFunction, "__call__", call)
