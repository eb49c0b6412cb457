"""Trains the splice network fused and stock from the same seeds, and compares the loss curves.

The network learns a trained one's log-probabilities on real DNA.
"""

import argparse
import sys
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.nn import functional

import atrous

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import command_line
from fasta import read_records
from splice_network import (
    FLANK,
    GROUPS,
    UNITS_PER_GROUP,
    SpliceLogits,
    SpliceNetwork,
    load_network,
    one_hot,
)

PARTS = 10  # Of a run, each with a mean loss.


@torch.no_grad()
def lessons(checkpoint: Path, fasta: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Both strands, with flanks, and the trained network's answers for them."""
    sequence = next(record.sequence for record in read_records(fasta) if record.sequence)
    strand = functional.pad(one_hot(sequence, device), (FLANK, FLANK))
    dna = torch.stack([strand, strand.flip(0, 1)])
    return dna, load_network(checkpoint).to(device).logits(dna).log_softmax(dim=1)


def loss_curve(
    dna: Tensor, answers: Tensor, seed: int, is_fused: bool, options: argparse.Namespace
) -> Tensor:
    groups, width = GROUPS[: options.groups], options.positions
    reach = UNITS_PER_GROUP * sum(dilation * (kernel_size - 1) for kernel_size, dilation in groups)
    torch.manual_seed(seed)
    model = SpliceLogits(SpliceNetwork(groups, reach)).to(dna.device)
    optimizer = torch.optim.Adam((atrous.fuse(model) if is_fused else model).parameters())
    # Each is (strand, channel, first position, position in the window).
    windows = dna[..., FLANK - reach :].unfold(2, width + 2 * reach, 1)
    targets = answers.unfold(2, width, 1)
    losses = []
    title = f"seed {seed}, {'fused' if is_fused else 'stock'}"
    for _ in track(range(options.steps), title, console=Console(stderr=True)):
        strands, firsts = (torch.randint(n, (options.batch,)) for n in (2, targets.shape[2]))
        guesses = model(windows[strands, :, firsts].contiguous()).log_softmax(dim=1)
        loss = functional.mse_loss(guesses, targets[strands, :, firsts])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack([part.mean() for part in torch.stack(losses).tensor_split(PARTS)]).cpu()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoint", type=Path, help="OpenSpliceAI's model_10000nt_rs10.pt")
    add("fasta", help="its first sequence is the training data")
    add("--steps", type=int, default=2000)
    add("--seeds", type=int, default=5)
    add("--batch", type=int, default=12)
    add("--positions", type=int, default=5000, help="the outputs of a window")
    add("--groups", type=int, choices=range(1, len(GROUPS) + 1), default=len(GROUPS))
    command_line.add_device(parser)
    options = parser.parse_args()
    for name, least in {"steps": PARTS, "seeds": 2, "batch": 1, "positions": 1}.items():
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    return options


@command_line.reporting_errors
def main() -> None:
    options = parse_arguments()
    dna, answers = lessons(options.checkpoint, options.fasta, options.device)
    if options.positions > answers.shape[2]:
        raise ValueError(f"--positions exceeds the sequence's {answers.shape[2]} bases")
    fused, stock = (
        torch.stack([loss_curve(dna, answers, n, is_fused, options) for n in range(options.seeds)])
        for is_fused in (True, False)
    )
    ends = [fused.amin(0), fused.amax(0), stock.amin(0), stock.amax(0)]
    print(f"{'to step':>8}{'fused: least, most':>20}{'stock: least, most':>20}")
    for part, row in enumerate(zip(*ends, strict=True), 1):
        print(f"{part * options.steps // PARTS:8}", *(f"{value:9.4f}" for value in row))
    if not ((ends[0] <= ends[3]) & (ends[2] <= ends[1])).all():
        sys.exit("The fused curves leave the spread between stock's seeds.")


if __name__ == "__main__":
    main()
