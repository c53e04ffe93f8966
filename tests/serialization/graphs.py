"""Reading and running an exported ONNX file."""

import onnx
import onnxruntime
import torch


def operators(file):
    return [node.op_type for node in onnx.load(file).graph.node]


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def work_on_constants(file):
    """The operators that have nothing but initializers for inputs."""
    graph = onnx.load(file).graph
    stored = {"", *(tensor.name for tensor in graph.initializer)}
    return [node.op_type for node in all_nodes(graph) if stored.issuperset(node.input)]


def results(file, *inputs):
    session = onnxruntime.InferenceSession(file)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return [*map(torch.from_numpy, session.run(None, feed))]
