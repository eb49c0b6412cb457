"""The example that writes speech: a pretrained Piper voice, with its vocoder fused."""

import io
import json
import shutil

import pytest
import torch

import atrous

soundfile = pytest.importorskip("soundfile")

TEXT = "Dilated layers hear further. Do they?"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def example():
    return pytest.importorskip("speak")


@pytest.fixture(scope="module")
def voice_file(example, tmp_path_factory):
    """The default voice without its noise, so that it repeats itself."""
    try:
        fetched = example.find_voice(example.DEFAULT_VOICE)
    except OSError as error:
        pytest.skip(str(error))
    path = tmp_path_factory.mktemp("voice") / "steady.onnx"
    path.symlink_to(fetched)
    config = json.loads(fetched.with_suffix(".onnx.json").read_bytes())
    config["inference"].update(noise_scale=0, noise_w=0)
    path.with_suffix(".onnx.json").write_text(json.dumps(config))
    return path


def test_the_fused_vocoder_says_what_stock_and_piper_do(example, voice_file):
    import piper

    whole = piper.PiperVoice.load(voice_file)
    sentences = map(whole.phonemes_to_ids, whole.phonemize(TEXT))
    expected = torch.cat([torch.from_numpy(whole.phoneme_ids_to_audio(ids)) for ids in sentences])
    voice = example.Voice(voice_file)
    stock = example.speech_of(voice, TEXT, CPU)
    atrous.fuse(voice.vocoder)
    fused = example.speech_of(voice, TEXT, CPU)
    assert atrous.last_backend() in atrous.backends("cpu")
    assert stock.abs().max() > 0.1
    assert (stock - expected).norm() < 1e-4 * expected.norm()
    assert (fused - stock).norm() < 1e-4 * stock.norm()


def test_it_writes_a_wav_file(example, voice_file, run_example, tmp_path, monkeypatch):
    saved_on_windows = f"\ufeff{TEXT}\r\n\r\n".encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(saved_on_windows)))
    options = "--voice", voice_file, "--device", "cpu", "--explain"
    output = run_example("speak", "-", "-o", tmp_path / "speech.wav", *options)
    assert "100.0% of the convolutions' arithmetic" in output.err
    samples, rate = soundfile.read(tmp_path / "speech.wav", dtype="float32")
    stock = example.speech_of(example.Voice(voice_file), TEXT, CPU)
    assert rate == 22_050
    torch.testing.assert_close(torch.from_numpy(samples), stock, rtol=0, atol=2e-4)


def test_bad_input_is_named_and_leaves_the_old_file(voice_file, run_example, tmp_path):
    old, cut = tmp_path / "speech.wav", tmp_path / "cut.onnx"
    old.write_text("kept")
    cut.write_bytes(voice_file.read_bytes()[:5000])
    shutil.copy(voice_file.with_suffix(".onnx.json"), cut.with_suffix(".onnx.json"))
    for text, voice, message in [
        (" \n", voice_file, "nothing to say"),
        (TEXT, cut, r"can't read .*cut\.onnx as a Piper voice"),
        (TEXT, "ljspeech", "neither a file nor a voice's name"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_example("speak", text, "-o", old, "--voice", voice, "--device", "cpu")
    assert old.read_text() == "kept"
