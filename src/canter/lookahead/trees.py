"""Building trees of guesses from paths of tokens, and finding paths in them again."""

from collections.abc import Iterable, Sequence

from canter.graph.batch import Tree

Path = tuple[int, ...]  # the guesses from the trunk down to a node


def tree_of(paths: Iterable[Path]) -> Tree:
    """Each path must come after its parent. Earlier ones take the earlier branches, whose keys need no moving."""
    paths = list(paths)
    if not paths or (len(paths[-1]) == len(paths) and len(set(paths)) == len(paths)):  # nothing, or a chain
        return Tree(list(paths[-1]) if paths else [], list(range(-1, len(paths) - 1)))
    ranks: dict[Path, tuple[int, ...]] = {(): ()}
    for path in paths:
        ranks.setdefault(path, (*ranks[path[:-1]], len(ranks)))
    indices = {path: index - 1 for index, path in enumerate(sorted(ranks, key=ranks.__getitem__))}
    del indices[()]
    return Tree([path[-1] for path in indices], [indices.get(path[:-1], -1) for path in indices])


def paths_of(tree: Tree) -> list[Path]:
    """Of the trunk's last row, and then of each guess: the order of a step's choices."""
    paths: list[Path] = [()]
    for token, parent in zip(*tree, strict=True):
        paths.append((*paths[parent + 1], token))
    return paths


def usable_prefixes(tokens: Sequence[int], depth: int, end_tokens: frozenset[int]) -> Iterable[Path]:
    for length, token in enumerate(tokens[:depth], start=1):
        if token in end_tokens:
            return
        yield tuple(tokens[:length])
