"""Times whole models after atrous.fuse, beside eager PyTorch and torch.compile, in fp32.

Each case is checked first, then called from a plain Python loop. A training step is the forward
pass, a loss and all parameter gradients. Saliency is the input's gradient, of a frozen model in
eval mode. A GPU uses TF32, as PyTorch's convolutions do by default.
The peer "rewritten" is the model in fp16 and channels-last, compiled, and always a CUDA graph.
"""

import argparse
import copy
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

import atrous
from atrous._cli.bench.floor import measure_rates
from atrous._cli.timing import median_seconds, peak_bytes, peer_settings

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from model_floor import floor_seconds
from networks import MaskedStage, ProfileNetwork, Vocoder, temporal_network, tower
from rewritten import rewrite
from splice_network import SpliceNetwork, load_network
from steps import Step, inference_step, outcome, relative_error, saliency_step, training_step

PEERS = ("eager", "compiled", "rewritten")
# The fused model may be this many times as far from full fp32 as eager PyTorch is, plus a floor.
# Gradients get a higher floor, because rounding flips the activations that are near zero.
ERROR_RATIO, OUTPUT_FLOOR, GRADIENT_FLOOR = 3, 1e-4, 1e-2

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    gpu_shape: Shape
    cpu_shape: Shape
    mode: Literal["inference", "training", "saliency"] = "inference"


CASES = {
    "splice-batch": Case(SpliceNetwork, (32, 4, 15000), (2, 4, 15000)),
    "splice-variant": Case(SpliceNetwork, (1, 4, 10101), (1, 4, 10101)),
    "splice-train": Case(SpliceNetwork, (12, 4, 15000), (1, 4, 15000), "training"),
    "splice-saliency": Case(SpliceNetwork, (32, 4, 15000), (2, 4, 15000), "saliency"),
    "profile": Case(ProfileNetwork, (512, 4, 2114), (8, 4, 2114)),
    "profile-saliency": Case(ProfileNetwork, (512, 4, 2114), (8, 4, 2114), "saliency"),
    "vocoder": Case(Vocoder, (4, 80, 512), (1, 80, 32)),
    "vocoder-train": Case(Vocoder, (16, 80, 32), (1, 80, 16), "training"),
    "tcn": Case(temporal_network, (32, 32, 4096), (2, 32, 4096)),
    "tcn-train": Case(temporal_network, (32, 32, 4096), (2, 32, 4096), "training"),
    "masked-tcn": Case(MaskedStage, (32, 64, 16384), (2, 64, 4096)),
    "gelu-tower": Case(lambda: tower(64, nn.GELU), (32, 64, 16384), (2, 64, 4096)),
    "tower-train": Case(lambda: tower(128, nn.ReLU), (32, 128, 8192), (2, 128, 2048), "training"),
}


def prepare(case: Case, arguments: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    batch, channels, length = case.gpu_shape if arguments.device == "cuda" else case.cpu_shape
    length *= arguments.stretch
    is_trained = case.build is SpliceNetwork and arguments.checkpoint
    model = load_network(arguments.checkpoint) if is_trained else case.build()
    if case.build in (SpliceNetwork, ProfileNetwork):
        x = functional.one_hot(torch.randint(channels, (batch, length))).mT.contiguous().float()
    else:
        x = torch.randn(batch, channels, length)
    model.train(case.mode == "training").requires_grad_(case.mode != "saliency")
    return model.to(arguments.device), x.to(arguments.device)


def compiled_steps(model: nn.Module, x: Tensor, case: Case, peers: list[str]) -> dict[str, Any]:
    torch.compiler.reset()
    steps = {}
    if "compiled" in peers:
        steps["compiled"] = make_step(torch.compile(model), x, case)
    if "rewritten" in peers and x.is_cuda and case.mode == "inference":
        rewritten, transposed = rewrite(model, x)
        steps["rewritten"] = make_step(torch.compile(rewritten), transposed, case)
    return steps


def make_step(model: Any, x: Tensor, case: Case) -> Step:
    if case.mode == "saliency":
        return saliency_step(model, x)
    if case.mode == "training":
        return training_step(model, (x,), lambda y: y.square().mean())
    return inference_step(model, (x,))


def comparable(step: Step, case: Case) -> Tensor:
    # A trained network's probabilities are nearly all 0 or 1, which would hide errors.
    are_probabilities = case.build is SpliceNetwork and case.mode == "inference"
    return outcome(step).clamp(min=1e-30).log() if are_probabilities else outcome(step)


def check(name: str, steps: dict[str, Any], case: Case) -> dict[str, float]:
    """The relative errors against eager without TF32."""
    with peer_settings(tf32=False):
        torch.backends.cudnn.benchmark = False
        exact = comparable(steps["eager"], case)
    errors = {
        peer: relative_error(comparable(steps[peer], case), exact)
        for peer in ("eager", "fused", "rewritten")
        if peer in steps
    }
    floor = OUTPUT_FLOOR if case.mode == "inference" else GRADIENT_FLOOR
    limit = ERROR_RATIO * errors["eager"] + floor
    if not errors["fused"] <= limit:
        sys.exit(f"{name}: the fused model's error is {errors['fused']:.2g}, above {limit:.2g}")
    return errors


def measure(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    case, device = CASES[name], torch.device(arguments.device)
    model, x = prepare(case, arguments)
    models = {"fused": atrous.fuse(copy.deepcopy(model)), "eager": model}
    steps = {peer: make_step(models[peer], x, case) for peer in models}
    steps |= compiled_steps(model, x, case, arguments.peers)
    result = {"case": name, "shape": x.shape, "error": check(name, steps, case), "ms": {}}
    result["backend"] = atrous.last_backend()
    for peer in ("fused", *arguments.peers):
        if peer in steps:
            graph = arguments.graph or peer == "rewritten"
            result["ms"][peer] = 1e3 * median_seconds(
                [steps[peer]], device, graph=graph, budget=0.2
            )
    result["peak_mb"] = {peer: peak_bytes(steps[peer], device) / 1e6 for peer in models}
    if x.is_cuda and case.mode == "inference":
        result["floor_ms"] = 1e3 * floor_seconds(model, x, measure_rates(device, ["fp16"]))
    return result


def warm_cache(name: str, arguments: argparse.Namespace) -> None:
    model, x = prepare(CASES[name], arguments)
    for step in compiled_steps(model, x, CASES[name], arguments.peers).values():
        step()
    print(f"{name}: compiled", flush=True)


def print_row(case: str, shape: str, *cells: str) -> None:
    print(f"{case:16} {shape:15}", *(f"{cell:>17}" for cell in cells), flush=True)


def print_result(result: dict[str, Any], peers: list[str]) -> None:
    ms, floor = result["ms"], result.get("floor_ms")
    print_row(
        result["case"],
        "x".join(map(str, result["shape"])),
        f"{ms['fused']:.3f}",
        f"{floor:.3f} ({floor / ms['fused']:.0%})" if floor else "",
        *(
            f"{ms[peer]:.3f} ({ms[peer] / ms['fused']:.2f}x)" if peer in ms else ""
            for peer in peers
        ),
        "{fused:.0f} / {eager:.0f}".format(**result["peak_mb"]),
        "{fused:.1e} / {eager:.1e}".format(**result["error"]),
        result["backend"],
    )


def parse_arguments() -> argparse.Namespace:
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all")
    add("--device", choices=("cpu", "cuda"), default=default_device, help="the CPU's are smaller")
    add("--checkpoint", type=Path, help="weights for the splice network; default: random")
    add("--graph", action="store_true", help="time CUDA graphs, which leaves out host overhead")
    add("--stretch", type=int, default=1, metavar="N", help="multiply each length by N")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    add("--compile-only", action="store_true", help="only fill torch.compile's cache")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda was given, but PyTorch sees no GPU")
    if arguments.stretch < 1:
        parser.error("--stretch must be at least 1")
    if arguments.graph and arguments.device != "cuda":
        parser.error("--graph needs a GPU")
    if arguments.checkpoint and not arguments.checkpoint.is_file():
        parser.error(f"--checkpoint is not a file: {arguments.checkpoint}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json is in a folder that doesn't exist: {arguments.json}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.compile_only:
        for name in arguments.cases:
            warm_cache(name, arguments)
        return
    on_gpu, peers = arguments.device == "cuda", arguments.peers
    device = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    report = {"device": device, "torch": torch.__version__, "graph": arguments.graph, "results": []}
    print(f"{device}; PyTorch {torch.__version__}")
    times = (f"{peer} ms" for peer in ("fused", "floor", *peers))
    print_row("case", "input", *times, "MB / eager's", "error / eager's", "back end")
    for name in arguments.cases:
        result = measure(name, arguments)
        print_result(result, peers)
        report["results"].append(result)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    with peer_settings():
        main()
