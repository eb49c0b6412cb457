"""Times atrous.deep_lift beside tangermeme's deep_lift_shap on stock PyTorch, in fp32.

Both get the same one-hot sequences and references on the device, and return their multipliers on
the CPU. The times include all that a call does, such as atrous's capture of the model.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tangermeme.deep_lift_shap import deep_lift_shap
from torch import Tensor, nn
from torch.nn import functional

import atrous

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from networks import ProfileNetwork
from splice_network import SpliceLogits, SpliceNetwork
from steps import relative_error

REFERENCES = 20
# Each case's model and length, its sequences on a GPU, and the references that run at once.
CASES: dict[str, tuple[Callable[[], nn.Module], int, int, int]] = {
    "profile": (ProfileNetwork, 2114, 256, 160),
    "splice": (lambda: SpliceLogits(SpliceNetwork()), 10001, 64, 40),
}


def score(outputs: Tensor) -> Tensor:
    return outputs[:, 1].sum(1, keepdim=True)


class Scored(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, dna: Tensor) -> Tensor:
        return score(self.model(dna))


def measure(name: str, device: str) -> None:
    build, length, count, batch_size = CASES[name]
    count, batch_size = (count, batch_size) if device == "cuda" else (1, 4)
    torch.manual_seed(0)
    model = build().to(device).eval()
    bases = torch.randint(4, (count, 1 + REFERENCES, length), device=device)
    dna = functional.one_hot(bases).mT.float()
    inputs, references = dna[:, 0].contiguous(), dna[:, 1:].contiguous()

    def ours(count: int) -> Tensor:
        pairs = inputs[:count], references[:count]
        return atrous.deep_lift(model, *pairs, score, batch_size=batch_size).cpu()

    def peers(count: int) -> Tensor:
        options = {"batch_size": batch_size, "device": device, "warning_threshold": float("inf")}
        found: Tensor = deep_lift_shap(
            Scored(model),
            inputs[:count],
            references=references[:count],
            raw_outputs=True,
            **options,
        )
        return found.cpu()

    results, seconds = [], []
    for run in (ours, peers):
        if device == "cuda":
            run(batch_size // REFERENCES)
        start = time.perf_counter()
        results.append(run(count))
        seconds.append(time.perf_counter() - start)
    print(
        f"{name}, {count} x {REFERENCES} x {length}: atrous {seconds[0]:.3f} s, tangermeme "
        f"{seconds[1]:.3f} s ({seconds[1] / seconds[0]:.1f}x), "
        f"relative difference {relative_error(*results):.1e}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default)
    arguments = parser.parse_args()
    for name in arguments.cases:
        measure(name, arguments.device)


if __name__ == "__main__":
    main()
