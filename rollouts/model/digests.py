"""Digests of a model's files. They are computed from the files, so no library version affects them."""

import hashlib
import json
from pathlib import Path

CONFIGURATION_FILES = """
config.json tokenizer.json tokenizer_config.json tokenizer.model vocab.json vocab.txt merges.txt added_tokens.json
special_tokens_map.json preprocessor_config.json processor_config.json
""".split()
# These keys record how a file was saved, except chat_template, which has a separate digest.
IGNORED_KEYS = frozenset({"transformers_version", "_name_or_path", "name_or_path", "chat_template"})


def compute_fingerprint(directory: Path) -> str:
    """Hash a sixteenth of each MiB of the weights, which any training would change."""
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*.safetensors")) or sorted(directory.glob("pytorch_model*.bin")):
        with path.open("rb") as file:
            for start in range(0, path.stat().st_size, 2**20):
                file.seek(start)
                digest.update(file.read(2**16))
    return digest.hexdigest()


def compute_configuration_digests(directory: Path) -> dict[str, str | None]:
    """Return a digest by file name, or None for a missing file. JSON formatting does not affect it."""
    paths = (directory / name for name in CONFIGURATION_FILES)
    return {path.name: _hash_file(path) if path.is_file() else None for path in paths}


def _hash_file(path: Path) -> str:
    content = path.read_bytes()
    if path.suffix == ".json":
        settings = {key: value for key, value in json.loads(content).items() if key not in IGNORED_KEYS}
        content = json.dumps(settings, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()
