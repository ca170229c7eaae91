"""Find which nodes of a graph, and of its functions, a server would run."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from estimator_cls.compat.protos import function_pb2, meta_graph_pb2, node_def_pb2
from estimator_cls.predictors.graph_model import init_op_name
from estimator_cls.predictors.served_model import callable_signatures

__all__ = ["Subgraph", "load_time_nodes", "request_time_nodes", "with_functions"]


class Subgraph(NamedTuple):
    """Some of a graph's nodes, and the functions that they call."""

    nodes: list[node_def_pb2.NodeDef]
    functions: list[function_pb2.FunctionDef]


def request_time_nodes(meta_graph: meta_graph_pb2.MetaGraphDef) -> list[node_def_pb2.NodeDef]:
    """List the top-level nodes that the signatures' outputs depend on."""
    signatures = callable_signatures(meta_graph).values()
    return _ancestors(meta_graph, (info.name for s in signatures for info in s.outputs.values()))


def load_time_nodes(meta_graph: meta_graph_pb2.MetaGraphDef) -> list[node_def_pb2.NodeDef]:
    """List the top-level nodes that the restore op and the init op depend on."""
    return _ancestors(meta_graph, [meta_graph.saver_def.restore_op_name, init_op_name(meta_graph)])


def with_functions(
    meta_graph: meta_graph_pb2.MetaGraphDef, nodes: Iterable[node_def_pb2.NodeDef]
) -> Subgraph:
    """Collect `nodes`, the functions that they call, and all the nodes inside those.

    A SavedModel also holds functions that only Python can reach; those are left out.
    """
    unvisited = {entry.signature.name: entry for entry in meta_graph.graph_def.library.function}
    names = set(unvisited)
    subgraph = Subgraph([], [])
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.op not in names:
            subgraph.nodes.append(node)
        for name in _callees(node):
            function = unvisited.pop(name, None)
            if function is not None:
                subgraph.functions.append(function)
                pending.extend(function.node_def)
    return subgraph


def _callees(node: node_def_pb2.NodeDef) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        yield value.func.name
        yield from (function.name for function in value.list.func)


def _ancestors(
    meta_graph: meta_graph_pb2.MetaGraphDef, tensors: Iterable[str]
) -> list[node_def_pb2.NodeDef]:
    unvisited = {node.name: node for node in meta_graph.graph_def.node}
    found, pending = [], list(tensors)
    while pending:
        node = unvisited.pop(pending.pop().lstrip("^").partition(":")[0], None)
        if node is not None:
            found.append(node)
            pending.extend(node.input)
    return found
