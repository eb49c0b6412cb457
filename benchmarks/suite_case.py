"""One case of the suite: its contenders, their errors and their times."""

import copy
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from steps import Step, inference_step, outcome, relative_error, training_step
from suite_models import MODELS, Shape, build
from tf32_operands import Tf32Operands
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import atrous
from atrous._cli.timing import median_seconds, peer_settings

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The fused model may be this many times as far from float64 as eager PyTorch is, plus a floor.
# Gradients get a higher floor, because rounding flips the activations that are near zero.
ERROR_RATIO, ERROR_FLOORS = 2, {"inference": 1e-5, "training": 2e-3}
SHARE = re.compile(r"([\d.]+)% of the convolutions' arithmetic")


@dataclass(frozen=True)
class Case:
    model: str
    mode: str  # "inference" or "training"
    batch: str  # "batch" or "single"
    dtype: str
    device: str = "cpu"
    compiled: bool = False  # Whether torch.compile is a peer.
    search: bool = False  # Whether cuDNN times its algorithms, or picks one by its heuristics.

    @property
    def name(self) -> str:
        return f"{self.model}:{self.mode}:{self.batch}:{self.dtype}"

    @property
    def shape(self) -> Shape:
        model = MODELS[self.model]
        batch, *rest = model.gpu_shape if self.device == "cuda" else model.cpu_shape
        return (batch if self.batch == "batch" else 1, *rest)


class Contest:
    """Other processes may use the device during `compile` and `check`, but not during `time`."""

    def __init__(self, case: Case) -> None:
        self.case = case
        is_training, dtype = case.mode == "training", TYPES[case.dtype]
        # 16-bit training keeps its weights in fp32, as users' does.
        self.autocast = dtype if is_training and dtype != torch.float32 else None
        stored = torch.float32 if is_training else dtype
        torch.manual_seed(0)
        with torch.device(case.device):
            self.eager = build(case.model).to(stored).train(is_training)
            self.x = torch.randn(case.shape).to(stored)
        self.fused = atrous.fuse(copy.deepcopy(self.eager))
        self.output_gradient: Tensor | None = None
        self.steps = {
            "fused": self.step(self.fused, self.x),
            "eager": self.step(self.eager, self.x),
        }

    def step(self, model: Any, x: Tensor) -> Step:
        arguments = MODELS[self.case.model].arguments(x)
        if self.case.mode == "inference":
            return inference_step(model, arguments)
        return training_step(model, arguments, self.loss, self.autocast)

    def loss(self, output: Tensor) -> Tensor:
        """Gives the output a random gradient of size 1, which needs no loss scaling in fp16."""
        if self.output_gradient is None:
            self.output_gradient = torch.randn(output.shape, device=output.device)
        return (output * self.output_gradient).sum()

    def compile(self) -> None:
        if self.case.compiled:
            self.steps["compiled"] = self.step(torch.compile(self.eager, dynamic=False), self.x)
            with self._preparing():
                self.steps["compiled"]()

    def check(self) -> dict[str, Any]:
        with self._preparing():
            exact = outcome(self.step(copy.deepcopy(self.eager).double(), self.x.double()))
            errors = {
                peer: relative_error(outcome(step), exact) for peer, step in self.steps.items()
            }
            may_use_tf32 = self.x.is_cuda and self.case.dtype == "fp32"
            if may_use_tf32 and not self._is_within_bound(errors):
                with Tf32Operands():
                    errors["tf32"] = relative_error(outcome(self.steps["eager"]), exact)
            multiply_adds = _multiply_adds(self.eager, MODELS[self.case.model].arguments(self.x))
        share = SHARE.search(atrous.explain(self.fused))
        return {
            "gflop": 2e-9 * multiply_adds,
            "share": float(share[1]) / 100 if share else None,
            "error": errors,
            "within_bound": self._is_within_bound(errors),
        }

    def time(self, seconds: float) -> dict[str, float]:
        """In ms, from a Python loop that runs for about `seconds` for each contender."""
        with _settings(search=self.case.search, deterministic=False):
            return {
                peer: 1e3 * median_seconds([step], self.x.device, graph=False, budget=seconds)
                for peer, step in self.steps.items()
            }

    def _is_within_bound(self, errors: dict[str, float]) -> bool:
        stock = errors.get("tf32", errors["eager"])
        return errors["fused"] <= ERROR_RATIO * stock + ERROR_FLOORS[self.case.mode]

    def _preparing(self) -> AbstractContextManager[None]:
        # A search on a shared GPU would choose badly, and cuDNN keeps its first choice for a shape.
        # It keeps deterministic algorithms apart, so asking for those leaves the search for later.
        return _settings(search=False, deterministic=self.case.search)


def _multiply_adds(model: nn.Module, arguments: tuple[Any, ...]) -> int:
    """Of the convolutions, in a forward pass."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(*arguments)
    return int(counter.get_flop_counts()["Global"][torch.ops.aten.convolution]) // 2


@contextmanager
def _settings(*, search: bool, deterministic: bool) -> Iterator[None]:
    from torch._dynamo import config

    # One process holds many cases of a model, and none may fall back to eager for that reason.
    limits = config.patch(recompile_limit=1 << 12, accumulated_recompile_limit=1 << 14)
    cudnn = torch.backends.cudnn.flags(enabled=True, benchmark=search, deterministic=deterministic)
    with peer_settings(), limits, cudnn:
        yield
