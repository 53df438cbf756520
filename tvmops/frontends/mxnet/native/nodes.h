// Operators of our own, whose nodes run a route.
#pragma once

#include "registry.h"

namespace tvmops {

// The attribute of a node of any of them.
struct Node {
  std::shared_ptr<const Route> route;
  std::vector<int> inputs;  // their positions among the route's arrays
  int first_output;
};

inline const Node& NodeOf(const NodeAttrs& attrs) { return dmlc::get<Node>(attrs.parsed); }

inline void RunNode(const NodeAttrs& attrs, const OpContext& context,
                    const std::vector<TBlob>& inputs, const std::vector<OpReqType>& requests,
                    const std::vector<TBlob>& outputs) {
  const Node& node = NodeOf(attrs);
  Array arrays[kMostArrays];
  for (size_t i = 0; i < inputs.size(); ++i) arrays[node.inputs[i]] = ArrayOf(inputs[i]);
  for (size_t i = 0; i < outputs.size(); ++i) {
    arrays[node.first_output + i] = ArrayOf(outputs[i], requests[i]);
  }
  AsMxnetError([&] { ExecutionIn(context, arrays).Run(*node.route); });
}

// Those that a kernel writes to, such as running statistics.
inline std::vector<uint32_t> UpdatedInputs(const NodeAttrs& attrs) {
  const Node& node = NodeOf(attrs);
  std::vector<uint32_t> updated;
  for (const Step& step : node.route->steps) {
    const auto outputs = step.arrays.begin() + step.launch.inputs;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (std::count(outputs, step.arrays.end(), node.inputs[i])) updated.push_back(i);
    }
  }
  return updated;
}

inline Op* Register(const char* name) {
  Op& op = dmlc::Registry<Op>::Get()->__REGISTER_OR_GET__(name);
  op.get_num_inputs = [](const NodeAttrs& attrs) { return NodeOf(attrs).inputs.size(); };
  op.get_num_outputs = [](const NodeAttrs& attrs) { return NodeOf(attrs).route->results.size(); };
  return &op;
}

inline Op* RunningKernels(Op* op, mxnet::FCompute run = RunNode) {
  *Attribute<mxnet::FResourceRequest>(op, "FResourceRequest", true) = AskForTempSpace;
  *Attribute<nnvm::FMutateInputs>(op, "FMutateInputs", true) = UpdatedInputs;
  for (const bool on_gpu : {false, true}) {
    if (auto* slot = Attribute<mxnet::FCompute>(op, ComputeName(on_gpu), true)) *slot = run;
  }
  return op;
}

}  // namespace tvmops
