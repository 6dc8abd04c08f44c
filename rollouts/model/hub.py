"""Resolve a Hub id to its cached snapshot. The Hub client handles downloads, revisions and authentication."""

import json
import logging
from functools import cache
from http import HTTPStatus
from pathlib import Path

from rollouts.model.digests import compute_fingerprint

log = logging.getLogger(__name__)
MAX_TIMEOUT = 60  # seconds to wait for the Hub if the model is cached
MAX_SOCKET_TIMEOUT = 2**31 // 1000  # seconds; a larger one raises OverflowError when the client connects
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


def is_on_hub(name: str | Path) -> bool:
    """Return whether `name` is a Hub id and not a local path."""
    return not (Path(name).is_absolute() or Path(name).is_dir())


def resolve_model_path(name: str | Path, config_file: str = "config.json", revision: str | None = None) -> str:
    """Return `name`, or its cached snapshot directory if it is a downloaded model that the Hub cannot serve now.

    The client falls back to its cache one file at a time, and retries for 23 s on each optional file that a model
    lacks. Loading from the snapshot directory makes that fallback once. A model without cached weights is left to the
    client.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_SOCKET_TIMEOUT)
    snapshot = find_cached_snapshot(name, config_file, revision)
    return snapshot if snapshot and not _is_served(str(name)) else str(name)


def find_cached_snapshot(name: str | Path, config_file: str = "config.json", revision: str | None = None) -> str | None:
    """Return the directory of the commit that the client last saw at `revision` or main, if it holds the weights."""
    if not is_on_hub(name):
        return None
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(str(name), config_file, revision=revision)
    return str(Path(cached).parent) if isinstance(cached, str) and _has_weights(Path(cached).parent) else None


def find_cached_commit(name: str, fingerprint: str) -> str | None:
    """Return a cached commit of the Hub model `name` whose weights have `fingerprint`, preferring the main branch."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json")
    if not isinstance(cached, str):
        return None
    snapshots = [Path(cached).parent, *sorted(Path(cached).parents[1].iterdir())]
    return next((snapshot.name for snapshot in snapshots if compute_fingerprint(snapshot) == fingerprint), None)


def _has_weights(snapshot: Path) -> bool:
    def has_all_shards(index: Path) -> bool:
        return all((snapshot / shard).exists() for shard in set(json.loads(index.read_bytes())["weight_map"].values()))

    indices = (snapshot / f"{name}.index.json" for name in WEIGHT_FILES)
    return any((snapshot / name).exists() for name in WEIGHT_FILES) or any(
        index.exists() and has_all_shards(index) for index in indices
    )


@cache
def _is_served(repository: str) -> bool:
    from huggingface_hub import constants, model_info
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
    from huggingface_hub.utils import httpx

    try:
        model_info(repository, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT))
    except OfflineModeIsEnabled:
        return False
    except (httpx.TransportError, HfHubHTTPError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR:
            return True  # the client reports a gated or missing repository itself
        log.warning("The Hub did not answer (%s), so the cached copy of %s is used.", type(error).__name__, repository)
        return False
    return True
