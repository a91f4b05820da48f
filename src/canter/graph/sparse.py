"""Block-sparse attention: a small indexer chooses blocks of tokens for each row, and attention reads only those."""

from dataclasses import dataclass

from canter.errors import ModelError
from canter.graph.ops import Attention, Paged, Rope
from canter.graph.tensor import Tensor, expect
from canter.quant import Weight


@dataclass(frozen=True)
class ChooseBlocks(Paged):
    """A row is the chosen blocks' numbers, rising. While there are too few, it lists blocks that are yet to come."""

    heads: int
    head_size: int
    block: int  # tokens in one
    norm: Weight
    eps: float
    rope: Rope | None
    window: None = None

    @property
    def state_size(self) -> int:
        return self.head_size


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention):
    """Its last input is the chosen blocks."""

    block: int


def choose_blocks(
    queries: Tensor, keys: Tensor, norm: Weight, *, count: int, block: int, eps: float, rope: Rope | None
) -> Tensor:
    """For each token, the best `count` of the whole blocks of `block` tokens so far. Ties go to the earlier block.

    `keys` is one head. A block's key is the mean of its tokens', with an RMS norm of weight `norm`, turned as at its
    first position. Its score is the sum of its positive dot products with the heads of `queries`.
    """
    expect(norm, keys.width)
    assert queries.width % keys.width == 0
    if rope and 2 * len(rope.frequencies) > keys.width:
        raise ModelError(f"the rotary embedding covers {2 * len(rope.frequencies)} elements of a head of {keys.width}")
    return Tensor(ChooseBlocks(queries.width // keys.width, keys.width, block, norm, eps, rope), (queries, keys), count)


def sparse(dense: Tensor, chosen: Tensor) -> Tensor:
    """The attention `dense`, in which a token sees only its `chosen` blocks and the unfinished one that it is in."""
    op, choice = dense.op, chosen.op
    assert type(op) is Attention and isinstance(choice, ChooseBlocks)
    if op.window or op.softcap or op.latent:
        raise ModelError("sparse attention can have no window, soft cap or latent")
    return Tensor(SparseAttention(**vars(op), block=choice.block), (*dense.inputs, chosen), dense.width)
