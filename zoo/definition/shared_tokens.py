"""Refuses the models whose blocks may be wrong when the cp ranks share each sample's tokens.

A block then gets only some spans of each sequence. One that mixes tokens by itself would run and give wrong
results, and nothing shows whether a block does so. A class that zoo does not know must therefore say.
"""

from torch import nn

from zoo.definition.network import Network

# torch's modules get no batch, so one that mixed tokens would mix packed sequences at any layout.
_KNOWN_MODULES = ("zoo.", "parallel.", "torch.nn.")


def why_tokens_cannot_be_shared(whole: Network) -> str | None:
    """Which block keeps the model from running at a cp above 1, and what to do about it."""
    for name, module in whole.named_modules():
        if unknown := _unknown_class_of(module):
            return (
                f"{name} runs the code of {unknown.__name__}, which would get only a part of each sequence. "
                "If it computes each token alone, or mixes tokens only through zoo's blocks or "
                "`batch.context`, give the class `context_parallel = True`"
            )
    return None


def require_shareable_tokens(whole: Network, cp: int) -> None:
    if cp > 1 and (reason := why_tokens_cannot_be_shared(whole)):
        raise ValueError(f"cp={cp} does not cover this model: {reason}")


def _unknown_class_of(module: nn.Module) -> type | None:
    """A class of the module that has methods, and does not itself say that they suit a share of tokens."""
    for base in type(module).__mro__[:-1]:  # the last is `object`
        members = vars(base)
        has_methods = any(callable(member) for name, member in members.items() if name != "__init__")
        is_known = base.__module__.startswith(_KNOWN_MODULES)
        if has_methods and not is_known and not members.get("context_parallel"):
            return base
    return None
