"""Batches that are objects of their own: `TensorDict`, PyTorch Geometric's `Batch` and `PackedSequence`.

They are recognised by their class's module, so no package is imported here.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence


def is_tensor_dict(node: object) -> bool:
    return any(base.__name__ == "TensorDictBase" for base in type(node).__mro__)


def _is_graph_batch(node: object) -> bool:
    return any(base.__module__ == "torch_geometric.data.batch" for base in type(node).__mro__)


def rows_in(node: Any) -> int | None:
    """None for any other object."""
    if isinstance(node, PackedSequence):
        return int(node.batch_sizes[0])
    if is_tensor_dict(node):
        return node.batch_size[0] if node.batch_size else None
    return node.num_graphs if _is_graph_batch(node) else None


def take_rows(node: Any, rows: slice | list[int]) -> Any:
    if is_tensor_dict(node):
        return node[rows]
    indices = range(rows_in(node) or 0)[rows] if isinstance(rows, slice) else rows
    if isinstance(node, PackedSequence):
        sequences = unpack_sequence(node)
        return pack_sequence([sequences[index] for index in indices], enforce_sorted=node.sorted_indices is None)
    followed = [key.removesuffix("_batch") for store in node.stores for key in store if key.endswith("_batch")]
    return type(node).from_data_list([node.get_example(index) for index in indices], follow_batch=followed)


def can_take_rows(node: Any) -> bool:
    """A batch of graphs comes apart as it was collated, and would lose attributes or edges that were added since."""
    if not _is_graph_batch(node):
        return True
    try:
        return _shapes_in(take_rows(node, slice(None))) == _shapes_in(node)
    except (LookupError, RuntimeError):  # it has lost some, or was not made from a list of graphs
        return False


def _shapes_in(graphs: Any) -> list[dict[str, object]]:
    return [{key: getattr(value, "shape", None) for key, value in store.items()} for store in graphs.stores]


def tensors_inside(node: Any) -> list[Tensor]:
    if isinstance(node, PackedSequence):
        values: Any = node.data, node.sorted_indices, node.unsorted_indices
    elif is_tensor_dict(node):
        values = node.values(include_nested=True, leaves_only=True)
    else:
        values = [value for store in node.stores for value in store.values()] if _is_graph_batch(node) else [node]
    return [value for value in values if isinstance(value, Tensor)]
