"""Turns text into a WAV file with a pretrained Piper voice, sped up by atrous.fuse.

The voice's HiFi-GAN vocoder, which has most of its arithmetic, runs in atrous's kernels.
"""

import argparse
import re
import sys
from pathlib import Path

import command_line
import huggingface_hub
import soundfile
import torch
from piper_voice import Voice
from torch import Tensor

import atrous

REPOSITORY = "rhasspy/piper-voices"
DEFAULT_VOICE = "en_US-ljspeech-medium"
VOICE_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")


def find_voice(name: str) -> Path:
    """A file's path, or a voice's name on the Hugging Face Hub."""
    if Path(name).is_file():
        return Path(name)
    if not (parts := VOICE_NAME.fullmatch(name)):
        raise ValueError(f"{name} is neither a file nor a voice's name, such as {DEFAULT_VOICE}")
    path = parts.expand(rf"\2/\1/\3/\4/{name}.onnx")
    try:
        huggingface_hub.hf_hub_download(REPOSITORY, f"{path}.json")
        return Path(huggingface_hub.hf_hub_download(REPOSITORY, path))
    except OSError as error:
        raise OSError(f"can't fetch {name} from {REPOSITORY}: {error}") from error


@torch.inference_mode()
def speech_of(voice: Voice, text: str, device: torch.device) -> Tensor:
    sentences = [voice.vocoder(frames.to(device)).flatten() for frames in voice.frames_of(text)]
    if not sentences:
        raise ValueError("the text has nothing to say")
    return torch.cat(sentences).cpu()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", help="what to say, or - for standard input")
    add("-o", "--output", type=command_line.new_file, required=True, help="the WAV file to write")
    add("--voice", default=DEFAULT_VOICE, help="on the Hub, or an .onnx file; default: %(default)s")
    command_line.add_device(parser)
    command_line.add_explain(parser)
    return parser.parse_args()


@command_line.reporting_errors
def main() -> None:
    arguments = parse_arguments()
    text = sys.stdin.buffer.read().decode("utf-8-sig") if arguments.text == "-" else arguments.text
    voice = Voice(find_voice(arguments.voice))
    atrous.fuse(voice.vocoder.to(arguments.device))
    speech = speech_of(voice, text, arguments.device)
    with arguments.output.open("wb") as file:
        soundfile.write(file, speech.numpy(), voice.config.sample_rate, "PCM_16", format="WAV")
    if arguments.explain:
        print(atrous.explain(voice.vocoder), file=sys.stderr)


if __name__ == "__main__":
    main()
