"""The first half of a LoRA product, in which each row reads its own adapter. The second is in a matmul's epilogue."""

from canter.compiler.language import *
from canter.graph.adapters import RANK_GROUP
from canter.kernels.epilogue import Epilogue, from_memory
from canter.kernels.low_rank import Term, down_products

ROWS = 8  # in an item, which mostly share its weights


@kernel
def adapt_down(
    count: Ptr[i64], adapters: Ptr[i32], terms: Table[Term], inputs: Rows[f32], buffers: Rest,
    *, columns: int, rank: int, epilogue: Epilogue,
) -> None:  # fmt: skip
    groups, parts = epilogue.width // RANK_GROUP, epilogue.width // rank
    for item in parallel((count[0] + ROWS - 1) // ROWS * groups, threads_for(columns // 8)):
        first_row, column = item // groups * ROWS, item % groups * RANK_GROUP
        results = scratch(f32, RANK_GROUP)
        for row in loop(first_row, minimum(first_row + ROWS, count[0])):
            term = terms[adapters[row].to(i64) * parts + column // rank]
            with alone():
                results.store(0, full(0.0, f32, RANK_GROUP))
            with when(column % rank < term.rank):
                products = down_products(term, inputs[row], columns, column % rank)
                with alone():
                    results.store(0, concatenate(products))
            epilogue.emit(buffers, row, column, RANK_GROUP, from_memory(results))
