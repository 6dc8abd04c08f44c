"""Triton kernels and their launchers.

Triton exists only on Linux. Import these modules inside the function that uses them, after a start-up check of
rollouts/model/kernel_dispatch.py has enabled the kernel.
"""
