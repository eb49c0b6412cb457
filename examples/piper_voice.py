"""Reads a Piper voice (VITS, in ONNX), and rebuilds its HiFi-GAN vocoder in stock PyTorch."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import onnxruntime
import piper
import torch
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx.utils import Extractor
from torch import Tensor, nn
from torch.nn import functional

PREFIX = "dec."  # Of the vocoder's weights.
SLOPE = 0.1

Layers = Mapping[str, nn.Module]


def numbered(layers: Layers, pattern: str) -> list[nn.Module]:
    """Those whose names fit the pattern with 0, 1 and so on."""
    names = map(pattern.format, range(len(layers)))
    return [layers[name] for name in names if name in layers]


class Block(nn.Module):
    """Residual units of two convolutions in the largest voices, and of one in the others."""

    def __init__(self, layers: Layers, name: str) -> None:
        super().__init__()
        lists = [numbered(layers, f"{name}.{kind}.{{}}") for kind in ("convs", "convs1", "convs2")]
        self.units = nn.ModuleList(map(nn.ModuleList, zip(*filter(None, lists), strict=True)))

    def forward(self, x: Tensor) -> Tensor:
        for unit in self.units:
            branch = x
            for conv in unit:
                branch = conv(functional.leaky_relu(branch, SLOPE))
            x = x + branch
        return x


class Vocoder(nn.Module):
    """HiFi-GAN's generator (Kong et al. 2020): from (N, C, frames) to (N, 1, samples)."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.stem, self.head = layers["conv_pre"], layers["conv_post"]
        self.upsamplers = nn.ModuleList(numbered(layers, "ups.{}"))
        count = len({name.split(".")[1] for name in layers if name.startswith("resblocks.")})
        blocks = [Block(layers, f"resblocks.{number}") for number in range(count)]
        size = count // len(self.upsamplers)
        self.stages = nn.ModuleList(
            nn.ModuleList(blocks[first : first + size]) for first in range(0, count, size)
        )

    def forward(self, frames: Tensor) -> Tensor:
        x = self.stem(frames)
        for upsampler, blocks in zip(self.upsamplers, self.stages, strict=True):
            x = upsampler(functional.leaky_relu(x, SLOPE))
            first, *others = (block(x) for block in blocks)
            x = sum(others, first) / len(blocks)
        return torch.tanh(self.head(functional.leaky_relu(x)))


def vocoder_nodes(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """The convolutions, by their modules' names. Under weight norm only a bias may keep its own."""
    return {
        node.input[-1].removeprefix(PREFIX).rpartition(".")[0]: node
        for node in graph.node
        if node.op_type in ("Conv", "ConvTranspose") and node.input[-1].startswith(PREFIX)
    }


def convolution(node: onnx.NodeProto, tensors: Mapping[str, onnx.TensorProto]) -> nn.Module:
    weights = [torch.tensor(numpy_helper.to_array(tensors[name])) for name in node.input[1:]]
    settings = {field.name: helper.get_attribute_value(field) for field in node.attribute}
    rows, columns, kernel_size = weights[0].shape
    is_transposed = node.op_type == "ConvTranspose"
    layer = (nn.ConvTranspose1d if is_transposed else nn.Conv1d)(
        *((rows, columns) if is_transposed else (columns, rows)),
        kernel_size,
        stride=settings["strides"][0],
        padding=settings["pads"][0],
        dilation=settings["dilations"][0],
        bias=len(weights) > 1,
    )
    layer.load_state_dict(dict(zip(("weight", "bias"), weights, strict=False)))
    return layer


class Voice:
    def __init__(self, path: Path) -> None:
        """Its settings lie beside it, with `.json` added to the name."""
        try:
            model = onnx.load(path)
            self.config = piper.PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_bytes()))
        except (DecodeError, KeyError, ValueError) as error:
            raise ValueError(f"can't read {path} as a Piper voice: {error}") from error
        nodes = vocoder_nodes(model.graph)
        if not {"conv_pre", "ups.0", "conv_post"} <= nodes.keys():
            raise ValueError(f"{path} holds no HiFi-GAN vocoder")
        if self.config.num_speakers > 1:
            raise ValueError(f"{path} has several speakers. Choose a voice with one")
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self.vocoder = Vocoder({name: convolution(node, tensors) for name, node in nodes.items()})
        self.vocoder.eval()

        frames = nodes["conv_pre"].input[0]
        model.graph.output.append(
            helper.make_tensor_value_info(frames, onnx.TensorProto.FLOAT, None)
        )
        front = Extractor(model).extract_model([x.name for x in model.graph.input], [frames])
        self._front = piper.PiperVoice(
            onnxruntime.InferenceSession(front.SerializeToString()), self.config
        )

    def frames_of(self, text: str) -> Iterator[Tensor]:
        """The vocoder's input for each sentence, which Piper computes in ONNX Runtime."""
        for phonemes in filter(None, self._front.phonemize(" ".join(text.split()))):
            frames = self._front.phoneme_ids_to_audio(self._front.phonemes_to_ids(phonemes))
            yield torch.from_numpy(frames).view(1, self.vocoder.stem.in_channels, -1)
