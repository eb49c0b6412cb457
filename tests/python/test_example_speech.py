"""The example that transcribes speech: pretrained wav2vec 2.0, fused, on a real recording."""

from pathlib import Path

import pytest
import torch

import atrous

soundfile = pytest.importorskip("soundfile")

# From LibriVox, in Debian's package pocketsphinx-testdata.
RECORDING = Path(
    "/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0880.wav"
)
WORDS = "HE WAS NOT AN ILL DISPOSED YOUNG MAN"


@pytest.fixture(scope="module")
def example():
    return pytest.importorskip("transcribe")  # Takes seconds, so not at collection.


@pytest.fixture
def pretrained(example):
    if not RECORDING.exists():
        pytest.skip("needs the recordings of the package pocketsphinx-testdata")
    try:
        return example.load_model(example.DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(str(error))


def test_the_fused_model_hears_what_stock_does(example, pretrained, run_example, monkeypatch):
    speech = example.read_speech(RECORDING, 16_000)
    stock = example.logits_of(*pretrained, speech)

    monkeypatch.setattr(example, "load_model", lambda _: pretrained)
    output = run_example("transcribe", RECORDING, "--device", "cpu", "--explain")
    assert output.out == f"{WORDS}\n"
    assert "7 of 8 convolutions fused" in output.err
    fused = example.logits_of(*pretrained, speech)
    assert atrous.last_backend() in atrous.backends("cpu")
    assert (fused - stock).norm() < 1e-4 * stock.norm()

    monkeypatch.setattr(example, "PIECE_FRAMES", 120)
    in_pieces = example.logits_of(*pretrained, speech)
    assert in_pieces.shape == stock.shape
    assert pretrained[1].tokenizer.decode(in_pieces.argmax(dim=1)) == WORDS


def test_stereo_at_another_rate_is_converted(example, tmp_path):
    def tone(rate):
        return torch.sin(torch.arange(rate // 10) * (2 * torch.pi * 440 / rate))

    stereo = torch.stack([0.75 * tone(44_100), 0.25 * tone(44_100)], dim=1)
    soundfile.write(tmp_path / "tone.wav", stereo.numpy(), 44_100, "PCM_24")
    speech = example.read_speech(tmp_path / "tone.wav", 16_000)
    torch.testing.assert_close(speech[50:-50], 0.5 * tone(16_000)[50:-50], rtol=0, atol=1e-3)


def test_bad_audio_is_named(example, tmp_path):
    (tmp_path / "text.wav").write_text("not a sound")
    with pytest.raises(ValueError, match=r"can't read .*text\.wav as audio"):
        example.read_speech(tmp_path / "text.wav", 16_000)
    soundfile.write(tmp_path / "empty.wav", [], 16_000)
    with pytest.raises(ValueError, match="has no samples"):
        example.read_speech(tmp_path / "empty.wav", 16_000)
