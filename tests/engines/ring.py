"""torch's context parallelism has ring attention for GPU kernels only. This gives it the CPU's, in torch's own ring."""

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental._context_parallel import _attention as theirs

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _like(model, tensors):
    return tuple(DTensor.from_local(it, model.device_mesh, model.placements, run_check=False) for it in tensors)


def _forward(_, args, kwargs):
    q, k, v = (it._local_tensor for it in args[:3])
    group = args[0].device_mesh.get_group()
    return _like(args[0], theirs._templated_ring_attention(group, 2, FORWARD, q, k, v, True, **kwargs)[:2])


def _backward(_, args, kwargs):
    grad, *saved = (it._local_tensor for it in args[:6])
    group = args[1].device_mesh.get_group()
    found = theirs._templated_ring_attention_backward(
        group, 2, BACKWARD, grad, "grad_out", *saved, True, dropout_p=0.0, **kwargs
    )
    return _like(args[1], found[:3])


def install():
    theirs.custom_ops.update({FORWARD: _forward, BACKWARD: _backward})
