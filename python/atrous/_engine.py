"""Frozen networks. They live in C++; this layer checks tensors and gives them the model's axes."""

import operator
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from atrous import _backends, _native, _network
from atrous._fuse.whole import capture_whole

# Numbered as DataType and Engine::Layout in include/atrous.
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_LAYOUTS = ("NCL", "NLC", "NL")

_ops = _native.ops
_run_engine = _native._kernel("_run_engine")
_substitute = _native._kernel("_substitute")
_push = _native._kernel("_push")


def _call(kernel: Callable[..., Any], *arguments: object) -> Any:
    """The stable ABI makes every exception a RuntimeError."""
    try:
        return kernel(*arguments)
    except RuntimeError as error:
        _native.raise_if_out_of_memory(error)
        if "CUDA failed" in str(error) or str(error).startswith("CPU out of memory"):
            raise
        raise ValueError(str(error)) from None


def _raise_if_failed(result: int, path: str | os.PathLike[str]) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result), os.fspath(path))
    return result


def _bytes_of(path: str | os.PathLike[str]) -> list[int]:
    encoded = list(os.fsencode(path))
    if 0 in encoded:
        raise ValueError("a path cannot hold a null byte")
    return encoded


def _count(name: str, value: int) -> int:
    count = operator.index(value)
    if not 0 < count < 2**63:
        raise ValueError(f"{name} must be 1 to 2**63 - 1, but is {count}")
    return count


def _empty_on(device: torch.device | str | int, dtype: torch.dtype = torch.float32) -> Tensor:
    like = torch.empty(0, device=device, dtype=dtype)
    if (reason := _backends.tensor_reason(like)) is not None:
        raise ValueError(reason)
    return like


class _Held:
    """What engines and streams share: an object in C++, and the tensors that it takes."""

    def __init__(self, number: int, device: torch.device) -> None:
        self._number, self._device = number, device
        weakref.finalize(self, _ops._release_engine, number).atexit = False
        dtype, first, last, self._channels, self._delay = _ops._describe_engine(number)
        self._dtype: torch.dtype = _TYPES[dtype]
        self._input_layout, self._output_layout = _LAYOUTS[first], _LAYOUTS[last]
        self._is_cuda = device.type == "cuda"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle {type(self).__name__}: use Engine.save and atrous.load")

    def _flags(self) -> int:
        tf32 = _native.ALLOW_TF32 if self._is_cuda and _native.cudnn_uses_tf32() else 0
        return tf32 | (0 if _backends.forced == _backends.STOCK else _backends.forced)

    def _check(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype is not self._dtype or tensor.device != self._device:
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, "
                f"but the engine takes {self._dtype} on {self._device}"
            )

    def _channels_first(self, name: str, x: Tensor, batch: int | None = None) -> Tensor:
        self._check(name, x)
        layout = self._input_layout
        if x.dim() == len(layout):
            rows = x if layout == "NCL" else x.mT if layout == "NLC" else x.unsqueeze(1)
            samples, channels, _ = rows.shape
            if channels == self._channels and batch in (None, samples):
                return rows
        sizes = {"N": "N" if batch is None else batch, "C": self._channels, "L": "L"}
        wanted = ", ".join(str(sizes[axis]) for axis in layout)
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have shape ({wanted})")

    def _as_output(self, y: Tensor) -> Tensor:
        layout = self._output_layout
        return y if layout == "NCL" else y.mT if layout == "NLC" else y.squeeze(1)


class Stream(_Held):
    """One endless input, a chunk at a time. `Engine.stream` makes it."""

    def __init__(self, number: int, device: torch.device, batch: int) -> None:
        super().__init__(number, device)
        self._batch = batch
        self._lock = threading.Lock()

    @property
    def delay(self) -> int:
        """The input positions that an output waits for."""
        return int(self._delay)

    def push(self, chunk: Tensor) -> Tensor:
        """Takes the input's next positions, and gives the outputs that no later one can change."""
        x = self._channels_first("chunk", chunk, self._batch)
        with self._lock:
            return self._as_output(_call(_push, self._number, x, self._flags()))

    def flush(self) -> Tensor:
        """Ends the input, gives the other outputs, and resets the stream."""
        with self._lock:
            return self._as_output(_call(_ops._flush, self._number, self._flags()))

    def reset(self) -> None:
        """Forgets the input so far."""
        with self._lock:
            _ops._reset_stream(self._number)


class Engine(_Held):
    """A network with its own copy of the weights. `freeze` and `load` make it."""

    def __init__(self, number: int, device: torch.device) -> None:
        super().__init__(number, device)
        if self._is_cuda:  # After this, any CUDA stream may read the weights.
            torch.cuda.current_stream(device).synchronize()

    def __copy__(self) -> "Engine":
        return self

    def __deepcopy__(self, memo: object) -> "Engine":
        return self

    def __repr__(self) -> str:
        return f"<atrous.Engine for {self._channels} channels of {self._dtype} on {self._device}>"

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    def __call__(self, x: Tensor) -> Tensor:
        """The model's output, for any batch and length. Autograd does not see the call."""
        rows = self._channels_first("x", x)
        return self._as_output(_call(_run_engine, self._number, rows, self._flags()))

    def stream(self, batch: int = 1) -> Stream:
        """A stream of `batch` inputs that advance together."""
        batch = _count("batch", batch)
        number = _call(_ops._open_stream, self._number, batch, self._flags())
        return Stream(number, self._device, batch)

    def substitute(
        self,
        x: Tensor,
        positions: Sequence[int] | Tensor,
        values: Tensor,
        *,
        window: int | None = None,
        memory: int = 1 << 30,
    ) -> Tensor:
        """The outputs for M changed copies of one input, as a batch.

        Args:
            x: The unchanged input, with a batch of 1.
            positions: Where each copy differs from `x`.
            values: Shape (M, channels): what each copy holds there.
            window: Gives only this many output positions, around the middle of those that the
                change reaches. Beyond the output's ends they hold NaN.
            memory: The most bytes to use, beside the result.
        """
        rows = self._channels_first("x", x, 1)
        self._check("values", values)
        where = torch.as_tensor(positions, device="cpu")
        is_whole = not (
            where.is_floating_point() or where.is_complex() or where.dtype is torch.bool
        )
        if where.dim() != 1 or not (is_whole or where.numel() == 0):
            raise ValueError(
                f"positions must be a list of integers, not {where.dtype} "
                f"of shape {tuple(where.shape)}"
            )
        limits = 0 if window is None else _count("window", window), _count("memory", memory)
        y = _call(_substitute, self._number, rows, where.long(), values, *limits, self._flags())
        return self._as_output(y)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file for `atrous.load`. If that fails, an old file stays whole."""
        _raise_if_failed(_call(_ops._save_engine, self._number, _bytes_of(path)), path)


def engine_of(
    network: _network.Network,
    parameters: Sequence[Tensor],
    like: Tensor,
    layouts: tuple[str, str] = ("NCL", "NCL"),
) -> Engine:
    """An engine with the device and type of `like`."""
    like = _empty_on(like.device, like.dtype)
    plain = [parameter.detach().cpu() for parameter in parameters]
    number = _call(_ops._freeze, network._table, plain, like, *map(_LAYOUTS.index, layouts))
    return Engine(number, like.device)


def freeze(model: nn.Module, example: Tensor) -> Engine:
    """Captures a model in eval mode whole, and copies its weights.

    Args:
        model: Takes one tensor, and returns one. It is not changed.
        example: An input of any batch and length. The engine gets its device and type.
    """
    if not isinstance(example, Tensor):
        raise TypeError(f"the example must be a tensor, not {type(example).__name__}")
    _empty_on(example.device, example.dtype)
    whole = capture_whole(model, example)
    layouts = whole.input_layout, whole.output_layout
    return engine_of(whole.network, whole.parameters, example, layouts)


def load(path: str | os.PathLike[str], device: torch.device | str | int = "cpu") -> Engine:
    """Reads a file from `Engine.save`, whichever device wrote it. It runs no code."""
    like = _empty_on(device)
    number = _raise_if_failed(_call(_ops._load_engine, _bytes_of(path), like), path)
    return Engine(number, like.device)
