"""Times frozen networks beside their peers, in fp32, from a plain Python loop.

Each contender's result is first compared with its peers'. A GPU uses TF32, as PyTorch's
convolutions do by default. ONNX Runtime gets as many threads as PyTorch has.
"""

import argparse
import copy
import importlib.util
import io
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import atrous
from atrous._cli.timing import median_seconds, peer_settings

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from networks import ProfileNetwork
from splice_network import SpliceNetwork
from suite_models import hifigan

Contenders = dict[str, Callable[[], Tensor]]  # Ours is the first.

CHUNK_FRAMES = 4
PEER_BATCH = 256
TOLERANCE = 5e-3


def dna(length: int, device: torch.device) -> Tensor:
    return functional.one_hot(torch.randint(4, (1, length)), 4).mT.contiguous().float().to(device)


def variant(device: torch.device) -> Contenders:
    model, x = SpliceNetwork().eval().to(device), dna(10101, device)
    engine, fused = atrous.freeze(model, x), atrous.fuse(copy.deepcopy(model))
    return {"engine": lambda: engine(x), "fused": lambda: fused(x), "eager": lambda: model(x)}


def scan(build: type[nn.Module], length: int, spread: int, device: torch.device) -> Contenders:
    """Random changes in the middle `spread` positions. The peer's inputs are made beforehand."""
    x = dna(length, device)
    engine = atrous.freeze(build().eval().to(device), x)
    count = changes_on(device)
    positions = (length - spread) // 2 + torch.randint(spread, (count,))
    values = dna(count, device)[0].T.contiguous()
    changed = x.repeat(count, 1, 1)
    changed[torch.arange(count), :, positions] = values
    batches = changed.split(PEER_BATCH if device.type == "cuda" else 8)
    return {
        "substitute": lambda: engine.substitute(x, positions, values),
        "engine": lambda: torch.cat([engine(batch) for batch in batches]),
    }


def changes_on(device: torch.device) -> int:
    return 4096 if device.type == "cuda" else 64


def stream(device: torch.device) -> Contenders:
    """The peers take a window with the context that a chunk needs on both sides.

    The input repeats one chunk, so that every call has the same result.
    """
    model, chunk = hifigan().eval().to(device), torch.randn(1, CHUNK_FRAMES, 80, device=device)
    engine = atrous.freeze(model, chunk)
    live = engine.stream()
    given = sum(live.push(chunk).shape[1] for _ in range(live.delay))
    size = engine(chunk).shape[1]
    start = live.delay * (CHUNK_FRAMES - 2)
    window = chunk[:, torch.arange(start, start + 2 * live.delay + CHUNK_FRAMES) % CHUNK_FRAMES]
    first = given - start * size // CHUNK_FRAMES

    def middle(function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(window)[:, first : first + size]

    return {
        "stream": partial(live.push, chunk),
        "engine": partial(middle, engine),
        "eager": partial(middle, model),
    }


def vocoder(frames: int, device: torch.device) -> Contenders:
    model, x = hifigan().eval().to(device), torch.randn(1, frames, 80, device=device)
    engine = atrous.freeze(model, x)
    contenders = {"engine": lambda: engine(x), "eager": lambda: model(x)}
    if device.type == "cpu" and importlib.util.find_spec("onnxruntime"):
        contenders["onnxruntime"] = exported(model, x)
    return contenders


def exported(model: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    import onnxruntime

    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    inputs = {"x": x.numpy()}
    return lambda: torch.from_numpy(session.run(None, inputs)[0])


CASES: dict[str, Callable[[torch.device], Contenders]] = {
    "splice-variant": variant,
    "splice-scan-middle": partial(scan, SpliceNetwork, 10101, 101),
    "splice-scan-all": partial(scan, SpliceNetwork, 10101, 10101),
    "profile-scan-middle": partial(scan, ProfileNetwork, 2114, 1000),
    "profile-scan-all": partial(scan, ProfileNetwork, 2114, 2114),
    "hifigan-stream": stream,
    **{f"hifigan-{frames}": partial(vocoder, frames) for frames in (1, 4, 100)},
}


def measure(name: str, device: torch.device, seconds: float) -> str:
    torch.manual_seed(0)
    contenders = CASES[name](device)
    ours, *others = (call() for call in contenders.values())
    error = max(float((ours - other).norm() / other.norm()) for other in others)
    if not error <= TOLERANCE:
        sys.exit(f"{name}: the results differ by {error:.2g}, above {TOLERANCE}")
    times = {
        contender: median_seconds([call], device, graph=False, budget=seconds)
        for contender, call in contenders.items()
    }
    (first, least), *peers = times.items()
    cells = [f"{first} {1e3 * least:.3f} ms"]
    if first == "substitute":
        cells[0] += f" ({changes_on(device) / least:,.0f} changes/s)"
    cells += (f"{peer} {1e3 * time:.3f} ms ({time / least:.2f}x)" for peer, time in peers)
    return f"{name:20} {', '.join(cells)}; difference {error:.1e}"


def main() -> None:
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    add("--device", choices=("cpu", "cuda"), default=default_device)
    add("--seconds", type=float, default=0.5, help="about how long each contender is timed")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("--device cuda was given, but PyTorch sees no GPU")
    if not 0 < arguments.seconds < 3600:
        parser.error("--seconds must be between 0 and 3600")
    machine = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}; PyTorch {torch.__version__}")
    for name in arguments.cases:
        print(measure(name, torch.device(arguments.device), arguments.seconds), flush=True)


if __name__ == "__main__":
    with peer_settings(), torch.no_grad():
        main()
