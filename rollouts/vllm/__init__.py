"""The vLLM rollout engines, colocated or as servers. vLLM itself is imported only in the processes that run it."""
