"""The private names of torch's autograd engine, checkpoints, dispatch modes and compiler."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from liger_dist._internals import Private

_Tensor = TypeVar("_Tensor", bound=Tensor)
# Torch's own types for these two lack most of their attributes.
Context: TypeAlias = Any  # of an autograd function
GraphNode: TypeAlias = Any
# Torch's types for these two are private.
Operator: TypeAlias = Any  # an overload of an aten op, as a dispatch mode is given it
CheckpointFrame: TypeAlias = Any

_NO_LEVELS = 'no layer goes beyond "mlp", and one that is not fused whole keeps all'
_UNKNOWN = (object, object)
_TOP_HOOKS = Private("torch:_C._autograd._top_saved_tensors_default_hooks", _NO_LEVELS, lambda _: _UNKNOWN)
_GRAPH_TASK = Private("torch:_C._current_graph_task_id", _NO_LEVELS, lambda: 0)
_HOOKS_REFUSED = Private("torch:_C._autograd._saved_tensors_hooks_get_disabled_error_message", _NO_LEVELS, str)
TRANSFORMED = Private("torch:_C._are_functorch_transforms_active", "`torch.func` refuses the fused ops", lambda: False)
FORWARD_GRAD = Private("torch:_C._is_fwd_grad_enabled", "the loss is not fused")
VERSIONS = Private("torch:Tensor._version", "nothing is fused")

_NO_ORDER = "on several ranks nothing is fused that has more than one parameter"
_SET_SEQUENCE = Private("torch:_C._functions.AccumulateGrad._set_sequence_nr", _NO_ORDER)
_SEQUENCE = Private("torch:_C._functions.AccumulateGrad._sequence_nr", _NO_ORDER)

_DENSE = "accumulated gradients, and a tied embedding's, are written whole and then added"
_WILL_RUN = Private("torch:_C._will_engine_execute_node", _DENSE)
_TENSOR_HOOKS = [Private(f"torch:Tensor.{it}", _DENSE) for it in ("_backward_hooks", "_post_accumulate_grad_hooks")]
_LOOKUP = [
    Private("torch:_C._functions.EmbeddingBackward0._raw_saved_indices", _DENSE),
    Private("torch:_C._autograd.SavedTensor.unpack_hook", _DENSE),
]

_NO_REUSE = "a gradient never takes the memory of a tensor that is no longer needed"
_HOLDERS = Private("torch:_C._storage_Use_Count", _NO_REUSE)
_STORAGE = Private("torch:UntypedStorage._cdata", _NO_REUSE)
KEEPS_GRAPH = Private(
    "torch:_C._autograd._get_current_graph_task_keep_graph",
    f"backward copies the head's gradients, a loss that is kept holds them, and {_NO_REUSE}",
    lambda: True,
)

_MODES = "torch.utils._python_dispatch"
_NO_REPLAY = '"layer" and "offload" recompute attention too'
DISPATCH_MODE = Private(f"{_MODES}:TorchDispatchMode", _NO_REPLAY, object)
_SLOW_HOST = '"layer" and "offload" take more of the host\'s time'
_CURRENT_MODE = Private(f"{_MODES}:_get_current_dispatch_mode", _SLOW_HOST, lambda: None)
_WITHOUT_MODE = Private(f"{_MODES}:_pop_mode_temporarily", _SLOW_HOST, nullcontext)
SDPA_OPS = [
    Private(f"torch:ops.aten._scaled_dot_product_{kernel}.default", _NO_REPLAY)
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
]
_FLASH_ATTN_OPS = ("::_flash_attn_forward", "::_flash_attn_varlen_forward")
_CHECKPOINT_FRAME = Private(
    "torch.utils.checkpoint:_CheckpointFrame.__init__",
    "`remove` must wait for the backward of a checkpointed forward",
    uses="recompute_fn",
)

_NO_GRAPHS = "no layer is replayed as a CUDA graph"
_FOR_GRAPHS = [
    Private(f"torch:{it}", _NO_GRAPHS) for it in ("_foreach_copy_", "_foreach_mul", "ops.aten.mm.default._schema")
]

# `torch.compiler.disable`, in the form that waits for the first call to import the compiler, and with it Triton.
never_compiled = Private("torch:_disable_dynamo", "`import liger_dist` is slower", torch.compiler.disable).value
_TRACED_ONCE = Private(
    "torch._dynamo.decorators:assume_constant_result",
    "a note breaks the compiler's graph",
    uses="_dynamo_marked_constant",
)

# The kernels' package looks these up for itself, since it imports nothing of this one.
for _name in ("_cuda_getDevice", "_cuda_getCurrentRawStream") if torch.backends.cuda.is_built() else ():
    Private(f"torch:_C.{_name}", "each launch of a kernel takes more of the host's time")
Private("triton.compiler:CompiledKernel.__init__", "each launch takes more of the host's time", uses="packed_metadata")
Private("triton.runtime.cache:triton_key", "the first step takes longer")


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pack and unpack hooks."""
    return _TOP_HOOKS.value(False)


def may_install_hooks() -> bool:
    """Whether we may install saved-tensor hooks. We may not under anybody else's, nor in a recompute."""
    return _TOP_HOOKS.value(False) is None and _GRAPH_TASK.value() == -1 and _HOOKS_REFUSED.value() is None


def checkpoint_frame() -> CheckpointFrame | None:
    """The state of the checkpoint whose first run this is, if there is one."""
    pack = (saved_tensor_hooks() or _UNKNOWN)[0]
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint" or not _CHECKPOINT_FRAME:
        return None
    return inspect.getclosurevars(pack).nonlocals.get("frame") if inspect.isfunction(pack) else None


def may_be_checkpointed() -> bool:
    """Whether this is a checkpoint's first run, or a backward, in which its second would come."""
    return _GRAPH_TASK.value() != -1 or checkpoint_frame() is not None


def wrap_recompute(frame: CheckpointFrame, decorator: Callable[..., Any]) -> None:
    frame.recompute_fn = decorator(frame.recompute_fn)


version: Callable[[Tensor], int] = attrgetter("_version")  # which grows with each change in place


def base(tensor: Tensor) -> Tensor:
    """What `tensor` is a view of, or itself."""
    found = getattr(tensor, "_base", None)
    return tensor if found is None else found


def needs_order() -> bool:
    """Whether there are other ranks, with whose order of gradients this one's must agree."""
    return dist.is_initialized() and dist.get_world_size() > 1


def keeps_order() -> bool:
    """Whether the order of gradients can be set, or need not be."""
    return bool(_SET_SEQUENCE and _SEQUENCE) or not needs_order()


def sequence_number(node: GraphNode) -> int:
    return node._sequence_nr() if _SEQUENCE else 0


def set_sequence_number(node: GraphNode, number: int) -> None:
    if _SET_SEQUENCE:
        node._set_sequence_nr(number)


def accumulates_unseen(accumulator: GraphNode, parameter: Tensor) -> bool:
    """Whether this backward will run the accumulator, and no hook in Python would see what that is given."""
    if not (_WILL_RUN and all(_TENSOR_HOOKS)) or parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        return False
    for register in (accumulator.register_prehook, accumulator.register_hook):
        with register(print) as handle:  # only a handle leads to the node's other hooks
            if len(handle.hooks_dict_ref()) > 1:
                return False
    try:
        return _WILL_RUN.value(accumulator)
    except RuntimeError:  # `autograd.grad` has asked for this one
        return False


def last_holders(tensor: Tensor) -> int | None:
    """Return how many tensors share its memory. None unless torch owns that, and no other backward may follow."""
    if not (_HOLDERS and _STORAGE) or KEEPS_GRAPH.value() or type(tensor) is not Tensor:
        return None
    storage = tensor.untyped_storage()  # which holds it too
    return _HOLDERS.value(storage._cdata) - 1 if storage.resizable() else None


def embedding_lookup(node: GraphNode) -> tuple[Tensor, int] | None:
    """Return the ids and the padding's id, if `node` is the backward of a plain `F.embedding` outside a checkpoint."""
    if node.name() != "EmbeddingBackward0" or not all(_LOOKUP):
        return None
    if node._saved_sparse or node._saved_scale_grad_by_freq or node._raw_saved_indices.unpack_hook is not None:
        return None
    padding = node._saved_padding_idx  # which comes unsigned
    try:
        return node._saved_indices, padding if padding < 2**63 else -1
    except RuntimeError:  # they have changed, or a backward has freed them: autograd will say so, if it matters
        return None


def plain_subclass(kind: type[_Tensor], tensor: Tensor, requires_grad: bool) -> _Tensor:
    """Return a leaf of class `kind` that shares the memory of `tensor`."""
    return Tensor._make_subclass(kind, tensor, requires_grad)


def function_of(tensor: Tensor) -> type | None:
    """Return the autograd function that has made `tensor`, or None. No `__torch_function__` is called."""
    with torch._C.DisableTorchFunctionSubclass():
        return getattr(tensor.grad_fn, "_forward_cls", None)


def at_end_of_backward(output: object, callback: Callable[[], None]) -> None:
    """Call `callback` once at the end of each backward that reaches `output`, before what later hooks queue."""
    tensors = [it for it in tree_leaves(output) if isinstance(it, Tensor) and it.requires_grad]
    tasks = set[int]()

    def queue(_: Tensor) -> None:
        if (task := _GRAPH_TASK.value()) not in tasks:
            tasks.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    for tensor in tensors:
        tensor.register_hook(queue)


def outside(mode: type) -> AbstractContextManager[object]:
    """Return a context that leaves the innermost dispatch mode, if it is of this class."""
    return _WITHOUT_MODE.value() if type(_CURRENT_MODE.value()) is mode else nullcontext()


def is_attention(operator: Operator) -> bool:
    """Whether it is one of PyTorch's fused attention kernels, or the forward of the flash-attn package."""
    if any(operator is known.value for known in SDPA_OPS):
        return True
    schema = getattr(operator, "_schema", None)
    return schema is not None and schema.name.endswith(_FLASH_ATTN_OPS) and not schema.is_mutable


def can_replay() -> bool:
    return all(_FOR_GRAPHS) and bool(DISPATCH_MODE)


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts."""
    if isinstance(value, tuple | list | dict):
        return [it for item in (value.values() if isinstance(value, dict) else value) for it in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def written_by(operator: Operator, args: Sequence[object], kwargs: dict[str, object]) -> list[Tensor]:
    """The tensors that this call changes."""
    if not operator._schema.is_mutable:
        return []
    formal = operator._schema.arguments
    given = dict(zip((it.name for it in formal), args, strict=False)) | kwargs
    return tensors_in([given.get(it.name) for it in formal if it.alias_info and it.alias_info.is_write])


def copies_of(tensors: Sequence[Tensor], into: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """Copy tensors, in one launch if they have one type. Unless they go `into` others, they must hold floats."""
    if into:
        torch._foreach_copy_([*into], [*tensors])
    return into or (tensors and torch._foreach_mul([*tensors], 1))


def when_traced(function: Callable[..., None]) -> Callable[..., None]:
    """`torch.compiler.assume_constant_result` without its import: the compiler calls `function` as it traces."""
    vars(function)[_TRACED_ONCE.uses] = True
    return function
