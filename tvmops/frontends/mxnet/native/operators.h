// The operators whose compute functions tvmops replaces, and their parameters.
#pragma once

#include "registry.h"

// These are not in the headers that MXNet ships. An attribute's type is checked by its name, and
// hook.py checks the fields.
namespace mxnet::op {

struct DotParam {
  bool transpose_a, transpose_b;
  dmlc::optional<int> forward_stype;
};

struct FullyConnectedParam {
  int num_hidden;
  bool no_bias, flatten;
};

struct ConvolutionParam {
  TShape kernel, stride, dilate, pad;
  uint32_t num_filter, num_group;
  uint64_t workspace;
  bool no_bias;
  dmlc::optional<int> cudnn_tune;
  bool cudnn_off;
  dmlc::optional<int> layout;
};

struct SoftmaxParam {
  int axis;
  dmlc::optional<double> temperature;
  dmlc::optional<int> dtype;
  dmlc::optional<bool> use_length;
};

struct LayerNormParam {
  int axis;
  float eps;
  bool output_mean_var;
};

struct GroupNormParam {
  int num_groups;
  float eps;
  bool output_mean_var;
};

}  // namespace mxnet::op

namespace tvmops {

// Each is read back by the function of its name in lowering.py.
using PutParameters = void (*)(Key*, const dmlc::any& parsed);

inline void NoParameters(Key*, const dmlc::any&) {}

inline void Dot(Key* key, const dmlc::any& parsed) {
  const auto& given = dmlc::get<mxnet::op::DotParam>(parsed);
  key->Put(given.transpose_a, given.transpose_b);
}

inline void FullyConnected(Key* key, const dmlc::any& parsed) {
  const auto& given = dmlc::get<mxnet::op::FullyConnectedParam>(parsed);
  key->Put(given.no_bias);
}

inline void Convolution(Key* key, const dmlc::any& parsed) {
  const auto& given = dmlc::get<mxnet::op::ConvolutionParam>(parsed);
  key->Put(given.no_bias, given.num_group, given.layout ? *given.layout : -1);
  for (const mxnet::TShape* pair : {&given.stride, &given.pad, &given.dilate}) key->PutAll(*pair);
}

inline void Softmax(Key* key, const dmlc::any& parsed) {
  const auto& given = dmlc::get<mxnet::op::SoftmaxParam>(parsed);
  key->Put(given.axis, given.use_length && *given.use_length, given.dtype && *given.dtype != -1);
  key->PutFloat(given.temperature ? *given.temperature : 1);
}

inline void LayerNorm(Key* key, const dmlc::any& parsed) {
  const auto& given = dmlc::get<mxnet::op::LayerNormParam>(parsed);
  key->Put(given.axis);
  key->PutFloat(given.eps);
}

inline void GroupNorm(Key* key, const dmlc::any& parsed) {
  const auto& given = dmlc::get<mxnet::op::GroupNormParam>(parsed);
  key->Put(given.num_groups);
  key->PutFloat(given.eps);
}

inline PutParameters ParametersNamed(std::string_view name) {
  constexpr std::pair<std::string_view, PutParameters> kAll[] = {
      {"dot", Dot},         {"fully_connected", FullyConnected}, {"convolution", Convolution},
      {"softmax", Softmax}, {"layer_norm", LayerNorm},           {"group_norm", GroupNorm}};
  for (const auto& [own, put] : kAll) {
    if (own == name) return put;
  }
  return NoParameters;
}

// Mirrored in hook.py.
struct Replacement {
  const char* forward;
  const char* backward;  // null if it stays MXNet's, or is made of other operators
  const char* parameters;
  int32_t shapes;  // how many of the first inputs imply all other shapes
  int32_t shapes_in_backward;  // where the backward operator has those among its inputs
};

}  // namespace tvmops
