"""Checks that read the graph and its signatures, and run nothing."""

from collections.abc import Iterator, Mapping

from estimator_cls.compat.protos import meta_graph_pb2, node_def_pb2, types_pb2
from estimator_cls.compat.tf_internals import PYTHON_OPS, must_compile
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.gate import graph_walk
from estimator_cls.gate.export import Export
from estimator_cls.gate.outcomes import Failed, fail_if, listed
from estimator_cls.serving.json_tensors import REST_TYPES
from estimator_cls.serving.op_lists import Attribute, read_op_list

__all__ = [
    "attributes",
    "default_signature",
    "dense_tensors",
    "ops",
    "python_callbacks",
    "rest_types",
    "tables",
    "variables_restored",
    "xla",
]

_VARIABLE_OPS = {"VarHandleOp", "VariableV2", "Variable"}
_TABLE_OPS = {"HashTable", "HashTableV2"}  # The mutable kinds work while empty.


def default_signature(export: Export) -> str:
    """Check that there is a `serving_default` signature."""
    if DEFAULT_SIGNATURE not in export.signatures:
        raise Failed(
            f"there is no {DEFAULT_SIGNATURE}, so a request that names no signature fails; "
            f"found: {listed(export.signatures) or 'none'}"
        )
    signature = export.signatures[DEFAULT_SIGNATURE]
    return f"{', '.join(sorted(signature.inputs))} -> {', '.join(sorted(signature.outputs))}"


def variables_restored(export: Export) -> str:
    """Check that loading sets every variable that the signatures read."""
    used, unset = _resources(export, _VARIABLE_OPS)
    if unset:
        raise Failed(f"the signatures read variables that graph mode never sets: {listed(unset)}")
    return f"the load sets all {len(used)} variables that the signatures read"


def tables(export: Export) -> str:
    """Check that loading fills every lookup table that the signatures use."""
    used, unset = _resources(export, _TABLE_OPS)
    if unset:
        raise Failed(f"the init op does not fill these lookup tables: {listed(unset)}")
    return f"the init op fills all {len(used)} lookup tables" if used else "no lookup tables"


def xla(export: Export) -> str:
    """Check that nothing the server runs needs XLA."""
    subgraph = export.executed
    compiled = [f.signature.name for f in subgraph.functions if must_compile(f.attr)]
    compiled += [
        node.attr["f"].func.name if "f" in node.attr else node.name
        for node in subgraph.nodes
        if must_compile(node.attr) or node.op == "XlaCallModule"
    ]
    if compiled:
        raise Failed(f"XLA is off in the server, and these need it: {listed(compiled)}")
    return "no function needs XLA"


def python_callbacks(export: Export) -> str:
    """Check that nothing the server runs calls back into Python."""
    calls = [f"{node.name} ({node.op})" for node in export.executed.nodes if node.op in PYTHON_OPS]
    if calls:
        raise Failed(f"the server has no Python to run {listed(calls)}")
    return "none"


def ops(export: Export) -> str:
    """Check that the server's release has every op, and can read the graph's version."""
    known = read_op_list(export.options.serving_version)
    used = {node.op for node in _imported_nodes(export)}
    if missing := sorted(used - set(known.ops)):
        raise Failed(f"TensorFlow Serving {known.tensorflow} has no op {listed(missing)}")
    needed = export.meta_graph.graph_def.versions.min_consumer
    if needed > known.graph_def_version:
        raise Failed(
            f"the graph needs a reader of GraphDef version {needed}, and TensorFlow Serving "
            f"{known.tensorflow} is at {known.graph_def_version}"
        )
    return f"TensorFlow Serving {known.tensorflow} has all {len(used)}"


def attributes(export: Export) -> str:
    """Check that the server's release accepts every op's attributes."""
    known = read_op_list(export.options.serving_version)
    fail_if(
        f"in TensorFlow Serving {known.tensorflow}, {node.op} {problem}"
        for node in _imported_nodes(export)
        if node.op in known.ops
        for problem in _attribute_problems(node, known.ops[node.op])
    )
    return f"TensorFlow Serving {known.tensorflow} knows every name and value"


def dense_tensors(export: Export) -> str:
    """Check that no input or output is ragged or sparse."""
    fail_if(
        f"{where} is ragged or sparse, so the server has no tensor to feed or fetch"
        for where, info in _tensors(export)
        if not info.name
    )
    return "every input and output is a plain tensor"


def rest_types(export: Export) -> str:
    """Check that REST can carry the type of every input and output."""
    type_names = (
        (where, types_pb2.DataType.Name(info.dtype))
        for where, info in _tensors(export)
        if info.name
    )
    fail_if(
        f"{where} is {type_name}, which REST cannot carry"
        for where, type_name in type_names
        if type_name not in REST_TYPES
    )
    return "REST can carry every input and output"


def _tensors(export: Export) -> Iterator[tuple[str, meta_graph_pb2.TensorInfo]]:
    for name, signature in export.signatures.items():
        for side, tensors in (("input", signature.inputs), ("output", signature.outputs)):
            for key in sorted(tensors):
                yield f"{name}: the {side} {key}", tensors[key]


def _resources(export: Export, kinds: set[str]) -> tuple[set[str], list[str]]:
    """The resources that requests use, and those among them that the load never touches."""

    def names(nodes: list[node_def_pb2.NodeDef]) -> set[str]:
        # Handles with one shared name are one resource.
        return {
            (node.attr["shared_name"].s.decode() if "shared_name" in node.attr else "") or node.name
            for node in graph_walk.with_functions(export.meta_graph, nodes).nodes
            if node.op in kinds
        }

    used = names(graph_walk.request_time_nodes(export.meta_graph))
    return used, sorted(used - names(graph_walk.load_time_nodes(export.meta_graph)))


def _imported_nodes(export: Export) -> list[node_def_pb2.NodeDef]:
    """List the nodes whose ops the server must know, even those that it never runs."""
    return graph_walk.with_functions(export.meta_graph, export.meta_graph.graph_def.node).nodes


def _attribute_problems(
    node: node_def_pb2.NodeDef, known: Mapping[str, Attribute]
) -> Iterator[str]:
    for name in sorted(name for name in node.attr if not name.startswith("_")):
        if name not in known:
            yield f"has no attribute {name}"
        elif known[name].allowed:
            value = node.attr[name]
            types = [value.type] if value.HasField("type") else value.list.type
            texts = [value.s] if value.HasField("s") else value.list.s
            given = {*map(types_pb2.DataType.Name, types), *(text.decode() for text in texts)}
            for stray in sorted(given - set(known[name].allowed)):
                yield f"does not accept {name}={stray}"
    for name, attribute in known.items():
        if attribute.required and name not in node.attr:
            yield f"needs the attribute {name}"
