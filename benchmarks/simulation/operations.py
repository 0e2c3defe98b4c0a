"""Runs torch's operations on meta tensors, and enters their results in a ledger."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.simulation import values
from benchmarks.simulation.ledger import Block, Ledger, block_of

META = torch.device("meta")
_CPU = torch.device("cpu")
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_TAKING_ONLY_A_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITING = {"copy_", "fill_", "zero_"}
_FACTORIES = {"empty", "zeros"}
_LARGEST_REAL_FLOATS = 2**20  # beyond so many, the host's are simulated too

Arguments = tuple[Any, ...]
Options = dict[str, Any]


class _Schema(NamedTuple):
    name: str
    is_view: bool
    written: tuple[tuple[int, str], ...]  # the places and names of the arguments that it changes
    has_results: bool
    needs_values: bool  # whether its result, or that result's shape, depends on them


class _Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Form":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def new(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=META)


class Operations(TorchDispatchMode):
    """`communicate` takes the collectives' operations, with their arguments."""

    def __init__(self, communicate: Callable[[OpOverload, Arguments], Any]) -> None:
        super().__init__()
        self.gpu = Ledger()
        self.host = Ledger()
        # The type of device that the running call names. To torch's C++, "cuda" has become "meta".
        self.asked: str | None = None
        self._communicate = communicate
        # Most meta functions are slow Python, and a step repeats the same few calls for every layer.
        self._makers: dict[Any, Callable[[Arguments], Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports it, which takes seconds

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # as a DTensor finds a shape
            return operation(*args, **kwargs)
        if not _PLAIN_TYPES.issuperset(types):
            return NotImplemented  # a DTensor comes back with its local tensors
        with torch._C.DisableTorchFunction():
            if operation.namespace == "c10d":
                return self._communicate(operation, args)
            return self._run(operation, args, kwargs)

    def _run(self, operation: OpOverload, args: Arguments, kwargs: Options) -> Any:
        schema = _schema_of(operation)
        if schema.is_view:
            return operation(*args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()])
        ledger = self._ledger_for(schema, inputs, args, kwargs)
        if ledger is None:
            return operation(*args, **kwargs)
        if schema.needs_values and (
            all(map(values.is_known, inputs)) or schema.name == "_local_scalar_dense"
        ):
            return _mapped(_on_values(operation, args, kwargs), lambda real: _simulated(real, ledger))

        result = self._result(operation, schema, args, kwargs)
        made = []
        for tensor in tensors_in([result]):
            storage = tensor.untyped_storage()
            if hasattr(storage, "block"):
                storage.block.resize(storage.nbytes())
            elif tensor.is_meta:
                storage.block = Block(ledger, storage.nbytes())
                made.append(tensor)
        if schema.written:
            _write_values(operation, schema, inputs, args, kwargs)
        elif made and all(map(values.can_be_known, made)):
            _compute_values(operation, schema, inputs, args, kwargs, made)
        if schema.name == "_flash_attention_backward":
            ledger.free(ledger.allocate(_flash_workspace_bytes(q=args[1], k=args[2])))
        return result

    def _ledger_for(
        self, schema: _Schema, inputs: list[Tensor], args: Arguments, kwargs: Options
    ) -> Ledger | None:
        """Where the results lie, or None if they are not simulated."""
        if self.asked == "cuda":
            return self.gpu
        if self.asked == "meta":
            return None
        blocks = [block for tensor in inputs if tensor.is_meta and (block := block_of(tensor))]
        if blocks:
            is_on_gpu = any(block.ledger is self.gpu for block in blocks)
            return self.gpu if is_on_gpu and self.asked is None else self.host
        if inputs:
            return None
        if kwargs.get("device") == META:  # torch's C++ makes a temporary beside a simulated tensor
            return self.gpu
        if schema.name not in _FACTORIES or not (kwargs.get("dtype") or torch.float32).is_floating_point:
            return None
        is_large = torch.Size(args[0]).numel() > _LARGEST_REAL_FLOATS
        return self.host if is_large or self.asked == "pinned" else None

    def _result(self, operation: OpOverload, schema: _Schema, args: Arguments, kwargs: Options) -> Any:
        if not schema.has_results:
            return None
        if schema.name == "copy_":
            return args[0]
        if schema.needs_values:
            return _on_meta(operation, args, kwargs)
        key = (operation, _key(args), _key(kwargs.values()), *kwargs)
        if maker := self._makers.get(key):
            return maker(args)

        result = _on_meta(operation, args, kwargs)
        results = tensors_in([result])
        if args and result is args[0] and torch.Tag.inplace_view not in operation.tags:
            self._makers[key] = lambda args: args[0]
        elif not any(hasattr(tensor.untyped_storage(), "block") for tensor in results):
            forms = list(map(_Form.of, results))
            if isinstance(result, Tensor):
                self._makers[key] = lambda _: forms[0].new()
            elif isinstance(result, tuple) and len(result) == len(forms):
                self._makers[key] = lambda _: tuple(form.new() for form in forms)
        return result


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    found = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, list | tuple):
            found += tensors_in(argument)
    return found


@cache
def _schema_of(operation: OpOverload) -> _Schema:
    schema = operation._schema
    written = tuple(
        (place, argument.name)
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    needs_values = bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operation.tags})
    return _Schema(
        operation.overloadpacket.__name__, operation.is_view, written, bool(schema.returns), needs_values
    )


def _key(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """All that the forms of an operation's results depend on."""
    parts: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            parts += argument.shape, argument.stride(), argument.dtype
        elif isinstance(argument, list | tuple):
            parts.append(_key(argument))
        else:
            parts += type(argument), argument
    return tuple(parts)


def _mapped(argument: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(argument, Tensor):
        return function(argument)
    if isinstance(argument, list | tuple):
        return type(argument)(_mapped(each, function) for each in argument)
    return argument


def _call(
    operation: OpOverload, args: Arguments, kwargs: Options, device: torch.device, convert: Callable[..., Any]
) -> Any:
    options = {name: _mapped(value, convert) for name, value in kwargs.items()}
    if "device" in options:
        options["device"] = device
    options.pop("pin_memory", None)
    return operation(*_mapped(args, convert), **options)


def _on_meta(operation: OpOverload, args: Arguments, kwargs: Options) -> Any:
    is_indexing = operation is torch.ops.aten.index.Tensor

    def convert(tensor: Tensor) -> Tensor:
        if is_indexing and tensor.dtype == torch.bool and tensor is not args[0]:
            return values.read(tensor)  # a mask decides the result's shape
        return tensor.to(META)

    return _call(operation, args, kwargs, META, convert)


def _on_values(operation: OpOverload, args: Arguments, kwargs: Options) -> Any:
    return _call(operation, args, kwargs, _CPU, values.read)


def _simulated(real: Tensor, ledger: Ledger) -> Tensor:
    tensor = torch.empty(real.shape, dtype=real.dtype, device=META)
    tensor.untyped_storage().block = Block(ledger, tensor.nbytes)
    values.assume(tensor, real)
    return tensor


def _compute_values(
    operation: OpOverload,
    schema: _Schema,
    inputs: list[Tensor],
    args: Arguments,
    kwargs: Options,
    made: list[Tensor],
) -> None:
    if schema.name in _TAKING_ONLY_A_SHAPE:
        real = _call(operation, args, kwargs, _CPU, lambda x: torch.empty((), dtype=x.dtype).expand(x.shape))
    elif schema.name not in _UNINITIALISED and all(map(values.is_known, inputs)):
        real = _on_values(operation, args, kwargs)
    else:
        return
    for tensor, real_tensor in zip(made, tensors_in([real]), strict=True):
        values.assume(tensor, real_tensor)


def _write_values(
    operation: OpOverload, schema: _Schema, inputs: list[Tensor], args: Arguments, kwargs: Options
) -> None:
    written = tensors_in(
        args[place] if place < len(args) else kwargs.get(name) for place, name in schema.written
    )
    if not all(map(values.can_be_known, written)):
        return
    if all(map(values.is_known, inputs)):
        _on_values(operation, args, kwargs)
    elif not written[0].is_meta:
        _on_values(operation, args, kwargs)  # the host will read this, so unknown values are refused
    elif schema.name in _OVERWRITING and all(map(values.is_known, inputs[1:])):
        target = torch.empty(args[0].shape, dtype=args[0].dtype)
        values.assume(args[0], _on_values(operation, (target, *args[1:]), kwargs))
    else:
        for tensor in written:
            values.forget(tensor)


def _flash_workspace_bytes(q: Tensor, k: Tensor) -> int:
    """FlashAttention sums the queries' gradient in float32, and makes the keys' and values' for each head."""
    tokens, heads, size = q.shape
    for_each_head = 2 * len(k) * heads * size * k.itemsize if k.shape[1] < heads else 0
    return 4 * tokens * heads * (size + 1) + for_each_head
