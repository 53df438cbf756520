// The arrays of an FComputeEx on a CPU, which oneDNN may have left in its blocked layouts.
//
// NDArray's inline methods depend on how MXNet was configured, so only exported ones are called.
#pragma once

#include "registry.h"

namespace tvmops {

using mxnet::NDArray;

// Set by hook.py. They are null in a build without oneDNN.
struct OneDnn {
  bool (*is_blocked)(const void* chunk);
  NDArray (*in_plain_layout)(const NDArray*);
  void (*forget_layout)(const NDArray*);
};
inline OneDnn one_dnn;

inline bool IsBlocked(const NDArray& array) {
  return one_dnn.is_blocked && array.ptr_ && one_dnn.is_blocked(array.ptr_.get());
}

inline Array ArrayOf(const NDArray& array, OpReqType request = mxnet::kWriteTo) {
  if (request == mxnet::kNullOp) return {nullptr, 0, Write::kNever};
  DLManagedTensor* tensor = array.ToDLPack();
  void* data = static_cast<char*>(tensor->dl_tensor.data) + tensor->dl_tensor.byte_offset;
  tensor->deleter(tensor);
  return {data, BytesOf(array.shape_, array.dtype_), WriteFor(request)};
}

// False if the operator should stay oneDNN's. `copies` keeps the plain copies of inputs.
inline bool LeaveOneDnn(const Route& route, const std::vector<NDArray>& inputs,
                        const std::vector<OpReqType>& requests, const std::vector<NDArray>& outputs,
                        std::vector<NDArray>* copies) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (requests[i] == mxnet::kAddTo && IsBlocked(outputs[i])) return false;
  }
  if (std::any_of(inputs.begin(), inputs.end(), IsBlocked)) {
    if (!route.steps[0].may_copy) return false;
    for (const NDArray& input : inputs) copies->push_back(one_dnn.in_plain_layout(&input));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (requests[i] != mxnet::kNullOp && IsBlocked(outputs[i])) one_dnn.forget_layout(&outputs[i]);
  }
  return true;
}

inline bool LeaveOneDnn(const Route&, const std::vector<TBlob>&, const std::vector<OpReqType>&,
                        const std::vector<TBlob>&, std::vector<TBlob>*) {
  return true;
}

}  // namespace tvmops
