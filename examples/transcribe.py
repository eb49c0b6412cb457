"""Turns speech into text with a pretrained wav2vec 2.0 model, sped up by atrous.fuse.

The model's front end, seven strided convolutions with GroupNorm and GELU, runs in atrous's kernels.
Prints one line a file.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import command_line
import soundfile
import torch
import torchaudio
import transformers
from torch import Tensor
from torch.nn import functional

import atrous

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
# Attention's cost grows with the square of the length, so a long recording runs in pieces. Each
# sees a margin of its neighbours. The model makes 50 frames a second.
PIECE_FRAMES, MARGIN_FRAMES = 1000, 100


def load_model(name: str) -> tuple[Any, Any]:
    """The model and its processor, from the Hugging Face Hub or from a folder."""
    try:
        processor = transformers.Wav2Vec2Processor.from_pretrained(name)
        return transformers.AutoModelForCTC.from_pretrained(name).eval(), processor
    except (OSError, TypeError, ValueError) as error:
        raise OSError(f"can't load {name} as a wav2vec 2.0 model for CTC: {error}") from error


def read_speech(path: Path, rate: int) -> Tensor:
    """One channel, at `rate` samples a second."""
    with path.open("rb") as file:
        try:
            samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"can't read {path} as audio: {error.error_string}") from error
    speech = torch.from_numpy(samples).mean(dim=1)
    if len(speech) == 0 or not speech.isfinite().all():
        raise ValueError(f"{path} has no samples, or some that are NaN or infinite")
    resampled: Tensor = torchaudio.functional.resample(speech, own_rate, rate)
    return resampled


@torch.inference_mode()
def logits_of(model: Any, processor: Any, speech: Tensor) -> Tensor:
    """Shape (frames, letters)."""
    extractor, hop = processor.feature_extractor, model.config.inputs_to_logits_ratio
    pieces = []
    for frame in range(0, max(len(speech) // hop, 1), PIECE_FRAMES):
        margin = min(frame, MARGIN_FRAMES)
        piece = speech[(frame - margin) * hop : (frame + PIECE_FRAMES + MARGIN_FRAMES) * hop]
        piece = functional.pad(piece, (0, max(2 * hop - len(piece), 0)))  # At least one frame.
        inputs = extractor(
            piece.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt"
        )
        logits = model(inputs.input_values.to(model.device)).logits[0]
        pieces.append(logits[margin : margin + PIECE_FRAMES])
    return torch.cat(pieces)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="file", help="WAV, FLAC, Ogg or MP3, at any rate")
    add("--model", default=DEFAULT_MODEL, help="on the Hub, or a folder; default: %(default)s")
    command_line.add_device(parser)
    command_line.add_explain(parser)
    arguments = parser.parse_args()
    for path in arguments.files:  # Before a download of some hundred megabytes.
        if not path.exists():
            parser.error(f"there is no file {path}")
    return arguments


@command_line.reporting_errors
def main() -> None:
    arguments = parse_arguments()
    model, processor = load_model(arguments.model)
    atrous.fuse(model.to(arguments.device))
    for path in arguments.files:
        speech = read_speech(path, processor.feature_extractor.sampling_rate)
        print(processor.tokenizer.decode(logits_of(model, processor, speech).argmax(dim=1)))
    if arguments.explain:
        print(atrous.explain(model), file=sys.stderr)


if __name__ == "__main__":
    main()
