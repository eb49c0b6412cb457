"""The suite's models and inputs. Those from libraries have their default sizes."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from towers import basenji_tower, convnext_stack, resnet, segan_decoder, segan_encoder

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    gpu_shape: Shape
    cpu_shape: Shape
    arguments: Callable[[Tensor], tuple[Any, ...]] = lambda x: (x,)
    in_means: bool = True


def from_transformers(family: str, name: str, config: str) -> Any:
    # Imported here, since that takes seconds and not every model needs it.
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return getattr(module, name)(getattr(module, config)())


def hifigan() -> nn.Module:
    model: nn.Module = from_transformers("speecht5", "SpeechT5HifiGan", "SpeechT5HifiGanConfig")
    for layer in model.modules():  # The class's own initial weights shrink the output to nothing.
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return model


def vits(name: str) -> Callable[[], nn.Module]:
    return partial(from_transformers, "vits", name, "VitsConfig")


def flow_arguments(x: Tensor) -> tuple[Any, ...]:
    """Rows of unequal lengths, no speaker, and the direction of synthesis."""
    batch, _, length = x.shape
    lengths = torch.linspace(length, length // 2, batch, device=x.device)
    mask = torch.arange(length, device=x.device) < lengths[:, None, None]
    return x, mask.to(x.dtype), None, True


def dac(name: str) -> Callable[[], nn.Module]:
    return partial(from_transformers, "dac", name, "DacConfig")


def encodec(name: str, *, lstm: bool) -> Callable[[], nn.Module]:
    def build() -> Any:
        model = from_transformers("encodec", name, "EncodecConfig")
        if not lstm:
            model.layers = nn.ModuleList(part for part in model.layers if not hasattr(part, "lstm"))
        return model

    return build


def conv_tasnet() -> Any:
    return importlib.import_module("torchaudio.models").ConvTasNet()


wav2vec2 = partial(from_transformers, "wav2vec2", "Wav2Vec2FeatureEncoder", "Wav2Vec2Config")

ENCODEC_AUDIO = (16, 1, 240_000), (2, 1, 24_000)
ENCODEC_FRAMES = (16, 128, 750), (2, 128, 75)

MODELS = {
    "conv-tasnet": Model(conv_tasnet, (8, 1, 32_000), (2, 1, 4000)),
    "hifigan": Model(hifigan, (4, 512, 80), (2, 16, 80)),
    "vits-decoder": Model(vits("VitsHifiGan"), (4, 192, 512), (2, 192, 8)),
    "vits-flow": Model(
        vits("VitsResidualCouplingBlock"), (16, 192, 512), (2, 192, 200), flow_arguments
    ),
    "dac-encoder": Model(dac("DacEncoder"), (2, 1, 131_072), (2, 1, 4096)),
    "dac-decoder": Model(dac("DacDecoder"), (2, 1024, 256), (2, 1024, 4)),
    "encodec-encoder": Model(encodec("EncodecEncoder", lstm=False), *ENCODEC_AUDIO),
    "encodec-decoder": Model(encodec("EncodecDecoder", lstm=False), *ENCODEC_FRAMES),
    "basenji": Model(basenji_tower, (16, 768, 1024), (2, 768, 128)),
    "resnet": Model(resnet, (128, 12, 5000), (2, 12, 5000)),
    "wav2vec2": Model(wav2vec2, (8, 160_000), (2, 16_000), in_means=False),
    "convnext": Model(convnext_stack, (16, 100, 1024), (2, 100, 200), in_means=False),
    "segan-encoder": Model(segan_encoder, (64, 1, 16_384), (2, 1, 16_384), in_means=False),
    "segan-decoder": Model(segan_decoder, (64, 1024, 8), (2, 1024, 8), in_means=False),
    "encodec-encoder-lstm": Model(
        encodec("EncodecEncoder", lstm=True), *ENCODEC_AUDIO, in_means=False
    ),
    "encodec-decoder-lstm": Model(
        encodec("EncodecDecoder", lstm=True), *ENCODEC_FRAMES, in_means=False
    ),
}


def build(name: str) -> nn.Module:
    """With random weights. Norms leave their defaults, at which a skipped one would not show."""
    model = MODELS[name].build()
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.GroupNorm | nn.LayerNorm):
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.uniform_(-0.5, 0.5)
            if isinstance(layer, nn.BatchNorm1d):
                layer.get_buffer("running_mean").uniform_(-0.5, 0.5)
                layer.get_buffer("running_var").uniform_(0.5, 1.5)
    return model
