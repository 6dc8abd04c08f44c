"""Serialization and content hashing of the values in an in-memory row that JSON cannot represent."""

import hashlib
import io
import pickle
import sys
import zlib
from dataclasses import dataclass
from typing import Any

from PIL import Image

_PROTOCOL = 4  # part of the digest; protocol 5 also records whether an array is writable


@dataclass(frozen=True)
class EncodedImage:
    """A value of a `datasets.Image` feature. It is stored encoded, and unpickles as the decoded PIL image."""

    value: dict[str, Any]  # with the keys `bytes` and `path`

    def __reduce__(self) -> tuple[Any, ...]:
        from datasets import Image as ImageFeature

        return ImageFeature().decode_example, (self.value,)


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def dump_object(value: Any) -> bytes:
    """Return a snapshot of `value`. It is compressed, because PIL pickles raw pixels."""
    _SnapshotPickler(buffer := io.BytesIO(), _PROTOCOL).dump(value)
    return zlib.compress(buffer.getbuffer(), 1)


def load_object(snapshot: bytes) -> Any:
    """Return a new copy of the value that `dump_object` was given."""
    return pickle.loads(zlib.decompress(snapshot))


def hash_object(value: Any) -> bytes:
    """Return a digest of the type and content of `value` that is the same in every process."""
    try:
        return _hash_pickle(value, use_memo=False)
    except (RecursionError, ValueError):  # a reference cycle
        return _hash_pickle(value, use_memo=True)


def _hash_pickle(value: Any, use_memo: bool = False) -> bytes:
    pickler = _DigestPickler(buffer := io.BytesIO(), _PROTOCOL)
    pickler.fast = not use_memo  # the memo records which equal objects are also identical
    pickler.dump(value)
    return hashlib.sha256(buffer.getbuffer()).digest()


class _SnapshotPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Clone tensors: a view pickles its entire storage, which may hold every row."""
        return value.detach().clone().__reduce_ex__(_PROTOCOL) if is_tensor(value) else NotImplemented


class _DigestPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """Replace the values whose pickle depends on the hash seed, a memory address or a file name."""
        if isinstance(value, set | frozenset):
            return type(value).__name__, sorted(map(_hash_pickle, value))
        if isinstance(value, EncodedImage):
            return "image", value.value["bytes"] or value.value["path"]
        if isinstance(value, Image.Image):
            return "image", value.mode, value.size, value.getpalette(), value.tobytes()
        if is_tensor(value):
            data = value.detach().cpu().flatten().contiguous().view(sys.modules["torch"].uint8)
            return str(value.dtype), tuple(value.shape), data.numpy().tobytes()
        return None
