"""The kernels that each kind of device has its own version of."""

from collections.abc import Callable
from dataclasses import dataclass

from canter.compiler import Target
from canter.compiler.language import *
from canter.compiler.target import CUDA
from canter.kernels.attention import Tile
from canter.kernels.cpu import attention, matmul
from canter.kernels.cpu.product import product
from canter.kernels.cuda import attention as cuda_attention
from canter.kernels.cuda import matmul as cuda_matmul
from canter.kernels.cuda import pieces
from canter.kernels.panels import Packed, Streams
from canter.quant import Format


@dataclass(frozen=True)
class DeviceKernels:
    packing: type[Packed]
    streams: Callable[[Format, int, int, Target], Streams]
    routines: Callable[[Format], list[Kernel]]  # which the matmuls take before their weights
    matmul: Callable[..., Kernel]
    expert_matmul: Callable[..., Kernel]
    tiling: type[Tile]
    finish_attention: Callable[..., Kernel]


def kernels_for(target: Target) -> DeviceKernels:
    if target is CUDA:
        return DeviceKernels(
            packing=pieces.Pieced,
            streams=pieces.streams,
            routines=lambda format: [],
            matmul=cuda_matmul.matmul,
            expert_matmul=cuda_matmul.expert_matmul,
            tiling=cuda_attention.ThreadTile,
            finish_attention=cuda_attention.finish_attention,
        )
    return DeviceKernels(
        packing=Packed,
        streams=Streams.of,
        routines=lambda format: [product(format=format)],
        matmul=matmul.matmul,
        expert_matmul=matmul.expert_matmul,
        tiling=attention.RegisterTile,
        finish_attention=attention.finish_attention,
    )
