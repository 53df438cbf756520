// Writing to MXNet's registry of operators, and running a route as an operator's FCompute.
//
// It reaches private members, since `Op::set_attr` refuses to replace an attribute and crashes in
// PyPI's 1.9.1.
#pragma once

#include "gcc48.h"

#include <mxnet/c_api.h>
#include <mxnet/ndarray.h>
#include <mxnet/op_attr_types.h>

#include "table.h"

namespace tvmops {

using mxnet::OpContext;
using mxnet::OpReqType;
using mxnet::TBlob;
using nnvm::NodeAttrs;
using nnvm::Op;

constexpr int kMostArrays = 16;

// Null if the operator lacks the attribute. Even with `add`, if no operator of this build has it.
template <typename Value>
Value* Attribute(const Op* op, const char* name, bool add = false) {
  if (!Op::GetAttrMap(name)) return nullptr;
  auto& entries = const_cast<nnvm::OpMap<Value>&>(Op::GetAttr<Value>(name)).data_;
  if (add && entries.size() <= op->index_) entries.resize(op->index_ + 1);
  if (op->index_ >= entries.size()) return nullptr;
  auto& [value, priority] = entries[op->index_];
  if (add) priority = std::max(priority, 1);
  return priority ? &value : nullptr;
}

inline const char* ComputeName(bool on_gpu) { return on_gpu ? "FCompute<gpu>" : "FCompute<cpu>"; }

inline std::vector<mxnet::ResourceRequest> AskForTempSpace(const NodeAttrs&) {
  return {mxnet::ResourceRequest::kTempSpace};
}

inline bool IsRecording() {
  bool is_recording = false;
  MXAutogradIsRecording(&is_recording);
  return is_recording;
}

inline Write WriteFor(OpReqType request) {
  if (request == mxnet::kNullOp) return Write::kNever;
  return request == mxnet::kAddTo ? Write::kAdd : Write::kOverwrite;
}

inline size_t BytesOf(const mxnet::TShape& shape, int dtype) {
  return shape.Size() * mshadow::mshadow_sizeof(dtype);
}

inline Array ArrayOf(const TBlob& blob, OpReqType request = mxnet::kWriteTo) {
  if (request == mxnet::kNullOp) return {nullptr, 0, Write::kNever};  // it may have no shape
  return {blob.dptr_, BytesOf(blob.shape_, blob.type_flag_), WriteFor(request)};
}

inline Execution ExecutionIn(const OpContext& context, const Array* arrays) {
  const mxnet::Context where = context.run_ctx.ctx;
  const bool on_gpu = where.dev_mask() == kGpu;
  // A Stream<gpu> begins with its CUDA stream, and is not declared without CUDA's headers.
  void* stream = on_gpu ? *static_cast<void**>(context.run_ctx.stream) : nullptr;
  Execution execution{arrays, where.dev_id, stream};
  for (const mxnet::Resource& resource : context.requested) {
    if (resource.req.type != mxnet::ResourceRequest::kTempSpace) continue;
    execution.scratch = [&resource](size_t bytes) {
      const auto words = mshadow::Shape1(bytes / sizeof(double) + 1);  // an index may have 32 bits
      return resource.get_space_typed<mshadow::cpu, 1, double>(words, nullptr).dptr_;
    };
  }
  return execution;
}

// The engine hands only its own kind of error to whoever awaits the result.
template <typename Function>
void AsMxnetError(Function function) try {
  function();
} catch (const std::runtime_error& error) {
  throw dmlc::Error(error.what());
}

}  // namespace tvmops
