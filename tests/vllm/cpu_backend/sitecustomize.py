"""Select vLLM's CPU platform on a machine without a GPU. Triton reads its variable on import, so this runs first."""

import os

if not os.path.exists("/dev/nvidiactl"):
    # vLLM disables Triton if it finds no driver, unless CUDA_VISIBLE_DEVICES is empty.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
