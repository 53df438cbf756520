// The operator of a fused kernel in a graph. fusing/rewriting.py writes its nodes.
#pragma once

#include "nodes.h"

#include <mutex>
#include <numeric>

namespace tvmops {

// A node names its route by a number, since a graph is text that anyone may have written.
inline std::vector<std::weak_ptr<const Route>> routes;
inline std::mutex routes_mutex;

inline int NumberRoute(const RouteHandle& route) {
  std::lock_guard lock(routes_mutex);
  routes.push_back(route);
  return routes.size() - 1;
}

inline size_t Number(const NodeAttrs& attrs, const std::string& name) {
  const auto found = attrs.dict.find(name);
  CHECK(found != attrs.dict.end()) << "a fused node lacks " << name;
  return std::atoll(found->second.c_str());
}

inline void Parse(NodeAttrs& attrs) {
  const size_t number = Number(attrs, "route"), inputs = Number(attrs, "inputs");
  std::lock_guard lock(routes_mutex);
  Node node{number < routes.size() ? routes[number].lock() : nullptr, {}, int(inputs)};
  CHECK(node.route && inputs < kMostArrays) << "a fused graph lasts only as long as its block";
  node.inputs.resize(inputs);
  std::iota(node.inputs.begin(), node.inputs.end(), 0);
  attrs.parsed = std::move(node);
}

template <typename Declared, typename Item, typename ItemOf>
void Infer(const Op* op, const char* attribute, ItemOf item_of) {
  using Argument = PointerArgument<std::vector<Item>>;
  using Inference = std::function<bool(const NodeAttrs&, Argument, Argument)>;
  auto* inference = reinterpret_cast<Inference*>(Attribute<Declared>(op, attribute, true));
  *inference = [item_of](const NodeAttrs& attrs, Argument, Argument outputs) {
    const auto& results = NodeOf(attrs).route->results;
    for (size_t i = 0; i < results.size(); ++i) Pointee(outputs)[i] = item_of(*results[i]);
    return true;
  };
}

// A parameter may have been cast through another block that shares it.
inline void RunChecked(const NodeAttrs& attrs, const OpContext& context,
                       const std::vector<TBlob>& inputs, const std::vector<OpReqType>& requests,
                       const std::vector<TBlob>& outputs) {
  const Step& step = NodeOf(attrs).route->steps[0];
  for (int i = 0; i < step.launch.inputs; ++i) {
    CHECK_EQ(ArrayOf(inputs[step.arrays[i]]).bytes, SizeInBytes(step.launch.operands[i]))
        << "a parameter has changed its dtype or shape since its block was compiled";
  }
  RunNode(attrs, context, inputs, requests, outputs);
}

inline const Op* RegisterFused() {
  Op* op = RunningKernels(Register("_tvmops_fused"), RunChecked);
  using Attributes = PointerArgument<NodeAttrs>;
  reinterpret_cast<std::function<void(Attributes)>&>(op->attr_parser) = [](Attributes attrs) {
    Parse(Pointee(attrs));
  };
  Infer<mxnet::FInferShape, mxnet::TShape>(op, "FInferShape", [](const Layout& layout) {
    return mxnet::TShape(layout.sizes.begin(), layout.sizes.end());
  });
  Infer<nnvm::FInferType, int>(op, "FInferType", [](const Layout& layout) { return layout.dtype; });
  return op;
}

}  // namespace tvmops
