"""Writes a stream of tensors, which every rank sees, to safetensors files that the ranks take in turns."""

import os
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from grpo.distributed import DistributedContext
from rollouts.model.weights import NamedTensors

FILE_BYTES = 2**30  # a file ends with the tensor that reaches this size. A rank holds one file in host memory

type Tensors = dict[str, Tensor]


class TensorFile(NamedTuple):
    """A file that one of the ranks wrote."""

    path: Path
    checksum: int
    tensor_bytes: dict[str, int]  # by name


def write_tensor_files(
    tensors: NamedTensors,
    directory: Path,
    distributed: DistributedContext,
    convert: Callable[[Tensors], Tensors] = dict,
) -> list[TensorFile]:
    """Write numbered files, whose content does not depend on the number of ranks, and return them on every rank.

    In each round every rank collects one file, and then all write at once. `convert` is applied to a file's tensors.
    """
    files: list[TensorFile] = []
    is_exhausted = False
    while not is_exhausted:
        own_tensors, is_exhausted = _collect_round(tensors, distributed)
        path = directory / f"{len(files) + distributed.rank:05}.safetensors"
        files += filter(None, distributed.run_on_all_ranks(partial(_write_file, own_tensors, path, convert)))
        del own_tensors
    return files


def _collect_round(tensors: NamedTensors, distributed: DistributedContext) -> tuple[Tensors, bool]:
    """Consume one file's tensors for each rank. Return host copies of this rank's, and whether the stream ended."""
    own_tensors, owner, file_bytes = {}, 0, 0
    for name, tensor in tensors:
        if owner == distributed.rank:
            own_tensors[name] = tensor.to("cpu", copy=True)
        file_bytes += tensor.nbytes
        if file_bytes >= FILE_BYTES:
            owner, file_bytes = owner + 1, 0
        if owner == distributed.world_size:
            return own_tensors, False
    return own_tensors, True


def _write_file(tensors: Tensors, path: Path, convert: Callable[[Tensors], Tensors]) -> TensorFile | None:
    if not tensors:
        return None
    tensors = {name: tensor.contiguous() for name, tensor in convert(tensors).items()}
    content = safetensors.torch.save(tensors, {"format": "pt"})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # the main rank, which renames the directory, may be on another host
    return TensorFile(path, zlib.crc32(content), {name: tensor.nbytes for name, tensor in tensors.items()})
