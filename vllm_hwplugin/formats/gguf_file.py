"""A GGUF file's keys and tensors. The file is mapped, so only what is used is read."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from vllm_hwplugin.errors import BadInput, Unsupported, one_line
from vllm_hwplugin.formats.json_file import read_head
from vllm_hwplugin.formats.rope import count


def is_gguf(path: Path) -> bool:
    return read_head(path, 4) == b"GGUF"


class _Reader(gguf.GGUFReader):
    """Adds two things to the `gguf` package's reader: it notices the end of the file, and it
    takes an array whole. One NumPy view per token costs ten seconds on a large vocabulary."""

    def __init__(self, path: Path) -> None:
        self.arrays: dict[int, list[Any]] = {}  # by offset
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        view = self.data.data
        item_type, length = struct.unpack_from("<IQ", view, orig_offs)
        end = orig_offs + 12
        if item_type == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(length):
                start = end + 8
                end = start + struct.unpack_from("<Q", view, end)[0]
                items.append(str(view[start:end], "utf-8", "replace"))
        elif item_type in self.gguf_scalar_to_np:
            numbers = self._get(end, self.gguf_scalar_to_np[item_type], length)
            items, end = numbers.tolist(), end + numbers.nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        self.arrays[orig_offs] = items
        return end - orig_offs, [self._get(orig_offs, np.uint8, end - orig_offs)], [], []

    def value(self, field: gguf.ReaderField) -> Any:
        if field.types:
            return field.contents()
        return self.arrays.get(field.offset + sum(part.nbytes for part in field.parts[:3]))


class GgufFile:
    def __init__(self, path: Path) -> None:
        if not is_gguf(path):
            raise BadInput(f"{path} is not a GGUF file: it does not begin with 'GGUF'")
        try:
            reader = _Reader(path)
            self.metadata = {name: reader.value(field) for name, field in reader.fields.items()}
        except (EOFError, struct.error, OverflowError) as error:
            size = path.stat().st_size
            raise BadInput(f"{path} is truncated: it ends early, at {size:,} bytes") from error
        except (ValueError, KeyError, IndexError, RecursionError) as error:
            raise BadInput(f"{path} cannot be read as GGUF: {one_line(error)}") from error
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise Unsupported(f"{path} is a big-endian GGUF")
        if self.metadata.get("split.count", 1) not in (0, 1):
            raise Unsupported(f"{path} is one part of several: join them with llama-gguf-split")
        if "general.architecture" not in self.metadata:
            raise BadInput(f"{path} has no general.architecture")
        self.path = path
        self.architecture = str(self.metadata["general.architecture"])
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}

    def get(self, key: str, default: Any = None) -> Any:
        """The value of one of the architecture's own keys, such as `rope.freq_base`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None) -> int:
        if self.get(key, default) is None:
            raise BadInput(f"{self.path} has no {self.architecture}.{key}")
        return count(self.get(key, default), f"{self.architecture}.{key}")

    @property
    def head_size(self) -> int:
        if self.get("attention.key_length") is not None:
            return self.count("attention.key_length")
        return self.count("embedding_length") // self.count("attention.head_count")


def expand(rows: np.ndarray, tensor: gguf.ReaderTensor) -> np.ndarray:
    """Some or all of `tensor.data`, as float32."""
    try:
        return gguf.dequantize(rows, tensor.tensor_type)
    except NotImplementedError as error:
        kind = tensor.tensor_type.name
        raise Unsupported(f"{tensor.name} has type {kind}, which cannot be decoded") from error


def split_pairs(rows: np.ndarray, head_size: int) -> np.ndarray:
    """Undo the converter's order for llama's q and k: rows 2j and 2j + 1 of a head return to
    j and j + head_size / 2. Quantisation blocks lie within rows, so this loses nothing."""
    return rows.reshape(-1, head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
