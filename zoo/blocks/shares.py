"""Which modules can work on one tp rank's share of the tokens, under sequence parallelism.

A class says so by an attribute of its own. An inherited one does not count, since a subclass may compute
something else. Any other module is given all tokens.
"""

from torch import Tensor, nn

from parallel.sequence import TokenShares
from zoo.core.batch import Batch


def is_token_wise(module: nn.Module | None) -> bool:
    """Whether `module(x)` treats each token on its own, with weights that every tp rank holds whole."""
    if module is None:
        return True
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        return all(map(is_token_wise, module))
    return vars(type(module)).get("token_wise", False)


def call_on_share(block: nn.Module, x: Tensor, batch: Batch, shares: TokenShares | None) -> Tensor:
    """`block(x, batch)`. With `shares`, `x` and the result are this rank's share of the tokens."""
    if shares is None:
        return block(x, batch)
    if _takes_shares(block):
        return block(x, batch, shares)
    return shares.divide(block(shares.join(x), batch))


def _takes_shares(block: nn.Module) -> bool:
    # FSDP2 gives a module a subclass of its own, so this looks for the class that defines `forward`.
    defining_class = next(kind for kind in type(block).__mro__ if "forward" in vars(kind))
    return "takes_shares" in vars(defining_class) and bool(block.takes_shares)


def after_dropout(share: Tensor, batch: Batch, shares: TokenShares) -> Tensor:
    """The mask is drawn for all tokens, which keeps the tp ranks' generators alike."""
    if not batch.dropout:
        return share
    mask = batch.dropped(share.new_ones(shares.tokens, *share.shape[1:]))
    return share * shares.take(mask)
