"""Parses the entries of `rollout.servers`: a URL, or the devices to start a server on. Needs no torch."""


def is_url(server: str) -> bool:
    """Return whether `server` is the URL of a running server."""
    return "://" in server


def parse_gpu_indices(server: str) -> list[int]:
    """Return [2, 3] for "cuda:2,3", and [] for "cpu" or a URL."""
    return [int(index) for index in server.removeprefix("cuda:").split(",")] if server.startswith("cuda:") else []
