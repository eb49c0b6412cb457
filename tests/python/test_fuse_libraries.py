"""Unmodified classes of transformers and torchaudio, at tiny sizes, run as a few networks."""

import pytest
import torch
from fuse_oracle import Twins, unsettle
from torch import nn

VITS = {"hidden_size": 8, "flow_size": 8, "speaker_embedding_size": 4}
VOCODER = {"upsample_initial_channel": 8, "resblock_kernel_sizes": [3, 5]}
VOCODER |= {"upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4]}
DAC = {"encoder_hidden_size": 2, "decoder_hidden_size": 8, "downsampling_ratios": [2, 3]}
ENCODEC = {"num_filters": 2, "hidden_size": 4, "upsampling_ratios": [5, 2]}
CENTRED = {**ENCODEC, "use_causal_conv": False, "norm_type": "time_group_norm"}
WAV2VEC = {"conv_dim": [4] * 7}


def from_transformers(family, config, name, **options):
    def make():
        module = pytest.importorskip(
            f"transformers.models.{family.lower()}.modeling_{family.lower()}"
        )
        return getattr(module, name)(getattr(module, f"{config or family}Config")(**options))

    return make


def conv_tasnet():
    sizes = {"enc_num_feats": 8, "msk_num_feats": 4, "msk_num_hidden_feats": 8, "msk_num_layers": 2}
    return pytest.importorskip("torchaudio.models").ConvTasNet(**sizes)


# How to make it, its arguments' shapes (None is the length), a length and its number of networks.
MODELS = {
    "HiFi-GAN": (
        from_transformers("SpeechT5", "SpeechT5HifiGan", "SpeechT5HifiGan", **VOCODER),
        *([(2, None, 80)], 5, 1),
    ),
    "VITS's decoder": (
        from_transformers("Vits", "", "VitsHifiGan", **VITS, **VOCODER),
        *([(2, 8, None), (2, 4, 1)], 5, 1),
    ),
    "VITS's flow": (
        from_transformers(
            "Vits", "", "VitsResidualCouplingBlock", **VITS, prior_encoder_num_flows=2
        ),
        *([(2, 8, None), (2, 1, None), (2, 4, 1)], 9, 2),
    ),
    "DAC's encoder": (from_transformers("Dac", "", "DacEncoder", **DAC), [(2, 1, None)], 50, 1),
    "DAC's decoder": (from_transformers("Dac", "", "DacDecoder", **DAC), [(2, 8, None)], 5, 1),
    "EnCodec's encoder": (
        from_transformers("Encodec", "", "EncodecEncoder", **ENCODEC),
        *([(2, 1, None)], 90, 2),
    ),
    "EnCodec's decoder": (
        from_transformers("Encodec", "", "EncodecDecoder", **CENTRED),
        *([(2, 4, None)], 9, 2),
    ),
    "wav2vec2": (
        from_transformers("Wav2Vec2", "", "Wav2Vec2FeatureEncoder", **WAV2VEC),
        *([(2, None)], 900, 1),
    ),
    "ConvTasNet": (conv_tasnet, [(2, 1, None)], 80, 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_model(name, device, no_tf32):
    make, shapes, length, networks = MODELS[name]
    model = unsettle(make())
    for layer in model.modules():  # Some classes' own weights shrink the output to nothing.
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    twins = Twins(model.to(device))
    for positions in (length, length + 3):
        args = [torch.randn([size or positions for size in s], device=device) for s in shapes]
        twins.check(*args)
        assert twins.calls(*args)[0] == networks
        assert "Latest call: 100.0%" in twins.report()
