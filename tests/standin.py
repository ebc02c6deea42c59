"""A second torch device, "standin", for a CPU-only build. Real numbers, real autograd, plain torch.Tensor.

Its tensors live in host memory under the PrivateUse1 key, and each kernel runs the CPU's on the same bytes.
Like CUDA it refuses mixed devices and .numpy(); with REFUSE_FLOAT64 it is as strict as MPS.
It counts transfers. Import it before any backward pass, in a process of its own: it cannot be undone.
"""

import collections
import sys

import torch as th
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE, CPU, aten = th.device("standin", 0), th.device("cpu"), th.ops.aten
CPU_KEY = th._C.DispatchKeySet(th._C.DispatchKey.CPU)
REFUSE_FLOAT64 = False
TRANSFERS = collections.Counter()  # by (direction, line of the caller)
OPS = set()  # (name, dtype of the first tensor)


def _note(direction):
    frame = sys._getframe(2)
    while frame and ("/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__):
        frame = frame.f_back
    where = f"{frame.f_code.co_filename.rpartition('site-packages/')[2]}:{frame.f_lineno}" if frame else "?"
    TRANSFERS[direction, where] += 1


def _alias(tensor, device, out=None):
    """The same bytes, on the other device."""
    held = tensor.untyped_storage()
    storage = th._C._construct_storage_from_data_pointer(held.data_ptr(), device, held.nbytes())
    storage.owner = held
    if out is None:
        out = (
            th.empty(0, dtype=tensor.dtype, device=CPU)
            if device is CPU
            else th._C._acc.create_empty_tensor((0,), tensor.dtype)
        )
    aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KEY, out, storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return out


def _is_ours(thing):
    return isinstance(thing, th.Tensor) and thing.device.type == "standin"


def _kernel(op, *args, **kwargs):
    name = op._schema.name.partition("::")[2]
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, th.Tensor)]
    if name == "_copy_from":
        source, target = args[:2]
        if _is_ours(source) != _is_ours(target):
            _note("to host" if _is_ours(source) else "to device")
        (_alias(target, CPU) if _is_ours(target) else target).copy_(_alias(source, CPU) if _is_ours(source) else source)
        return target
    OPS.add((str(op), str(tensors[0].dtype) if tensors else None))
    if name in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
        _note("to host")
    for one in tensors:
        if not _is_ours(one) and one.ndim:  # as on CUDA, a CPU scalar mixes with anything
            if name in ("index", "_index_put_impl_") and _is_ours(args[0]) and any(one is index for index in args[1]):
                _note("to device")
            else:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got standin:0 and cpu")
    twins = {}

    def down(thing):
        if _is_ours(thing):
            if id(thing) not in twins:
                twins[id(thing)] = (
                    thing,
                    _alias(thing, CPU) if thing.numel() else th.empty(thing.shape, dtype=thing.dtype, device=CPU),
                )
            return twins[id(thing)][1]
        return CPU if isinstance(thing, th.device) else thing

    def up(thing):
        if not isinstance(thing, th.Tensor):
            return thing
        if REFUSE_FLOAT64 and thing.dtype is th.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64")
        for ours, twin in twins.values():
            if twin is thing:
                return (
                    ours
                    if (ours.shape, ours.data_ptr()) == (twin.shape, twin.data_ptr())
                    else _alias(twin, DEVICE, ours)
                )
        return _alias(thing, DEVICE)

    with th.no_grad():
        return tree_map(up, op(*tree_map(down, args), **tree_map(down, kwargs)))


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        _alias(th.empty(size, dtype=tensor.dtype, device=CPU), DEVICE, tensor)
    return tensor


def _bound(function, op):
    return lambda *args, **kwargs: function(op, *args, **kwargs)


_ALL, _ATEN = th.library.Library("_", "IMPL"), th.library.Library("aten", "IMPL")
_ALL.fallback(_kernel, "PrivateUse1")
_ATEN.impl("resize_", _resize, "PrivateUse1")
# Views change only sizes and strides, which the CPU's kernels do for any device.
for op in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
):
    _ATEN.impl(op, _bound(lambda op, *args, **kwargs: op.redispatch(CPU_KEY, *args, **kwargs), op), "PrivateUse1")
# These have a default kernel, which would hide the fallback.
for op in (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.mse_loss.default,
    aten.smooth_l1_loss.default,
):
    _ATEN.impl(op, _bound(_kernel, op), "PrivateUse1")


def _lstm_cell(from_input, from_hidden, c, input_bias, hidden_bias):
    """torch asks every device but the CPU for this kernel."""
    write, forget, new, read = (gates := from_input + from_hidden + input_bias + hidden_bias).chunk(4, dim=1)
    c = forget.sigmoid() * c + write.sigmoid() * new.tanh()
    return read.sigmoid() * c.tanh(), c, gates


_ATEN.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


def _load_lstm(lstm, *args, **kwargs):
    """Parameters that have weak references cannot be swapped."""
    lstm._flat_weight_refs = []
    th.nn.Module._load_from_state_dict(lstm, *args, **kwargs)
    lstm._init_flat_weights()


th.nn.LSTM._load_from_state_dict = _load_lstm


def _restore(storage, location):
    if location.startswith("standin"):
        return _alias(th.empty(0, dtype=th.uint8, device=CPU).set_(storage), DEVICE).untyped_storage()


th.serialization.register_package(
    1, lambda storage: "standin:0" if storage.device.type == "standin" else None, _restore
)
# On CUDA, module.to() keeps each Parameter's identity, and SB3 builds its optimisers before that call.
th.__future__.set_swap_module_params_on_conversion(True)
