"""The strides of a backward graph that has convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import compile_fx
from torch._inductor.fx_passes.post_grad import view_to_reshape

from tvmops.frontends.torch.fusing.cores import CONVOLUTION_BACKWARD

_CAST, _COPY = torch.ops.prims.convert_element_type.default, torch.ops.aten.clone.default
_CONTIGUOUS: dict[str, Any] = {"memory_format": torch.contiguous_format}


def follow_saved_images(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """The forward graph may have saved them in another format than was traced."""
    _keep_weights_contiguous(module.graph)
    view_to_reshape(module)
    with torch.no_grad():
        compile_fx.fake_tensor_prop(module, inputs)


def _keep_weights_contiguous(graph: fx.Graph) -> None:
    """Autograd would copy an NCHW weight's channels-last gradient. Here, its cast does that too."""
    output = graph.output_node()
    for result in output.all_input_nodes:
        if _is_cast_weight_gradient(result) and result.meta["val"].is_contiguous():
            with graph.inserting_before(output):
                output.replace_input_with(
                    result, graph.call_function(_COPY, (result,), _CONTIGUOUS)
                )


def _is_cast_weight_gradient(node: fx.Node) -> bool:
    if node.target is not _CAST:
        return False
    (item,) = node.all_input_nodes
    is_gradient = [each.target for each in item.all_input_nodes] == [CONVOLUTION_BACKWARD]
    return is_gradient and item.args[1:] == (1,)
