"""Two gloo ranks on loopback, against one process with the whole batch."""

import datetime
import os

import pytest
import torch
from block_models import assert_close, buffers_of, make_pair
from torch import distributed, multiprocessing, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import atrous

BATCH = 6
# name: the samples of rank 0, the norm's options
SYNC_CASES = {
    "even": (3, {}),
    "uneven": (1, {"momentum": None}),
    "empty rank": (0, {"affine": False}),
}


def make_stacks(device, **options):
    torch.manual_seed(0)
    pairs = [make_pair(device, dilation=dilation, **options) for dilation in (1, 3)]
    fused, stock = (nn.Sequential(*layers) for layers in zip(*pairs, strict=True))
    return fused, stock, torch.randn(BATCH, 8, 21, device=device) + 2


def train_step(model, x, loss_scale=1):
    x = x.clone().requires_grad_()
    y = model(x)
    (y.sin().sum() * loss_scale).backward()
    return {"y": y.detach(), "dx": x.grad / loss_scale}


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]


def share_of(rank, tensor, first_rank_samples=BATCH // 2):
    return tensor.split([first_rank_samples, BATCH - first_rank_samples])[rank]


def run_sync_norm(rank, device, name):
    samples, options = SYNC_CASES[name]
    fused, stock, x = make_stacks(device, **options)
    fused = nn.SyncBatchNorm.convert_sync_batchnorm(fused)
    for _ in range(2):
        actual = train_step(fused, share_of(rank, x, samples))
        expected = {key: share_of(rank, t, samples) for key, t in train_step(stock, x).items()}
    for gradient in gradients_of(fused):
        distributed.all_reduce(gradient)
    return (
        (actual, gradients_of(fused), buffers_of(fused)),
        (expected, gradients_of(stock), buffers_of(stock)),
    )


def run_all_ranks_empty(_, device):
    fused, stock, x = make_stacks(device)
    train_step(nn.SyncBatchNorm.convert_sync_batchnorm(fused), x[:0])
    train_step(stock, x[:0])
    return buffers_of(fused), buffers_of(stock)


def run_compiled_sync_norm(rank, device):
    fused, stock, x = make_stacks(device)
    fused = nn.SyncBatchNorm.convert_sync_batchnorm(fused)
    actual = train_step(torch.compile(fused, backend="eager"), share_of(rank, x))
    return actual, {key: share_of(rank, t) for key, t in train_step(stock, x).items()}


def run_ddp(rank, device):
    fused, stock, x = make_stacks(device)
    # DistributedDataParallel takes SyncBatchNorm on GPUs only.
    if device == "cuda":
        fused = nn.SyncBatchNorm.convert_sync_batchnorm(fused)
    else:
        fused.eval(), stock.eval()
    train_step(nn.parallel.DistributedDataParallel(fused), share_of(rank, x), loss_scale=2)
    train_step(stock, x)
    return gradients_of(fused), gradients_of(stock)


def run_fsdp(rank, device):
    fused, stock, x = make_stacks(device)
    fused, mesh = nn.SyncBatchNorm.convert_sync_batchnorm(fused), init_device_mesh(device, (2,))
    for module in (*fused, fused):
        fully_shard(module, mesh=mesh)
    train_step(fused, share_of(rank, x), loss_scale=2)
    train_step(stock, x)
    return [gradient.full_tensor() for gradient in gradients_of(fused)], gradients_of(stock)


def run_flat_fsdp(rank, device):
    fused, stock, x = make_stacks(device)
    sharded = FullyShardedDataParallel(fused.eval(), device_id=torch.device(device))
    train_step(sharded, share_of(rank, x), loss_scale=2)
    train_step(stock.eval(), x)
    whole = torch.cat([gradient.flatten() for gradient in gradients_of(stock)])
    return gradients_of(sharded), [whole.chunk(2)[rank]]


SCENARIOS = {
    **{f"sync norm, {name}": (run_sync_norm, name) for name in SYNC_CASES},
    "sync norm, all ranks empty": (run_all_ranks_empty,),
    "ddp": (run_ddp,),
}
CPU_SCENARIOS = {
    "compiled sync norm": (run_compiled_sync_norm,),
    "fsdp": (run_fsdp,),  # gloo lacks FSDP's collectives for CUDA tensors.
    "flat fsdp": (run_flat_fsdp,),
}


def scenarios_for(device):
    return SCENARIOS | (CPU_SCENARIOS if device == "cpu" else {})


def run_rank(rank, device, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    timeout = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    outcomes = {}
    for name, (run, *arguments) in scenarios_for(device).items():
        outcomes[name] = (*run(rank, device, *arguments), atrous.last_backend())
    torch.save(outcomes, folder / f"rank{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
def test_two_ranks_match_one_process(device, tmp_path):
    multiprocessing.spawn(run_rank, (device.type, tmp_path), nprocs=2)
    for rank in range(2):
        outcomes = torch.load(tmp_path / f"rank{rank}.pt")
        assert list(outcomes) == list(scenarios_for(device.type))
        actual, expected, backends = ({k: o[i] for k, o in outcomes.items()} for i in range(3))
        assert_close(actual, expected, 5e-4)
        assert set(backends.values()) == {atrous.backends(device)[0]}


def test_sync_norm_without_a_process_group_is_batch_norm():
    fused, stock, x = make_stacks("cpu")
    fused = nn.SyncBatchNorm.convert_sync_batchnorm(fused)
    assert_close(train_step(fused, x), train_step(stock, x))
    assert atrous.last_backend() == atrous.backends("cpu")[0]
