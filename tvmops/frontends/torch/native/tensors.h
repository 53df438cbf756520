// PyTorch's tensors and settings in the dispatch table's terms.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>

#include "table.h"

namespace tvmops {

using Tensors = c10::SmallVector<at::Tensor, 16>;

// aoti_torch_get_current_cuda_stream, in a build that has CUDA.
inline int32_t (*get_cuda_stream)(int32_t device, void** stream) = nullptr;

inline void* CurrentStream(c10::Device device) {
  void* stream = nullptr;
  if (device.is_cuda() && get_cuda_stream) get_cuda_stream(device.index(), &stream);
  return stream;
}

// Dense, and with its values in its memory: not negated, named, wrapped or a subclass's.
inline bool IsOrdinary(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kOrdinary({DispatchKey::CPU, DispatchKey::CUDA,
                                           DispatchKey::AutogradCPU, DispatchKey::ADInplaceOrView,
                                           DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA});
  return kOrdinary.isSupersetOf(tensor.key_set());
}

// Read back by `Tensor` in lowering.py.
inline void PutTensor(Key* key, const at::Tensor& tensor) {
  const c10::Device device = tensor.device();
  const bool is_channels_last = tensor.suggest_memory_format() != c10::MemoryFormat::Contiguous;
  key->Put(tensor.scalar_type(), device.is_cuda() ? device.index() : -1, is_channels_last,
           tensor.dim());
  key->PutAll(tensor.sizes());
  key->PutAll(tensor.strides());
}

// All that a decision reads besides the arguments. Python reads the same settings by itself.
inline void PutConditions(Key* key, c10::Device device) {
  using Backend = at::Float32Backend;
  const at::Context& context = at::globalContext();
  const Backend backend = device.is_cuda() ? Backend::CUDA : Backend::MKLDNN;
  key->Put(context.float32Precision(backend, at::Float32Op::MATMUL),
           context.float32Precision(backend, at::Float32Op::CONV));
  if (device.is_cuda()) {
    key->Put(context.allowFP16AccumulationCuBLAS() + 2 * context.userEnabledCuDNN() +
             4 * IsCapturing(CurrentStream(device)));
  } else {
    key->Put(at::get_num_threads());
  }
}

// In the place of a result's dtype. lowering/cuda_attention.py has the same numbers.
constexpr int kIntegerResult = -2;  // no tensor, but the layout's one size
constexpr int kPhiloxResult = -3;   // an int64 that is on the CPU, except during a capture

inline at::Tensor NewTensor(const Layout& layout, c10::Device device) {
  if (layout.dtype == kIntegerResult) return at::Tensor();
  if (layout.dtype == kPhiloxResult) {
    const c10::Device own = IsCapturing(CurrentStream(device)) ? device : c10::Device(c10::kCPU);
    return at::empty_strided({}, {}, at::dtype(at::kLong).device(own));
  }
  const auto dtype = static_cast<c10::ScalarType>(layout.dtype);
  return at::empty_strided(layout.sizes, layout.strides, at::dtype(dtype).device(device));
}

inline at::Tensor CopyTo(const Layout& layout, const at::Tensor& tensor) {
  const at::Tensor copy = NewTensor(layout, tensor.device());
  at::Tensor target = copy, source = tensor;
  for (int64_t axis = copy.dim() - 1; axis >= 0; --axis) {
    if (copy.stride(axis) || !copy.size(axis)) continue;
    target = target.select(axis, 0), source = source.select(axis, 0);  // it is broadcast
  }
  target.copy_(source);
  return copy;
}

inline Array ArrayOf(const at::Tensor& tensor) {
  if (!tensor.defined()) return {nullptr, 0, Write::kNever};
  int64_t span = 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    span += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  return {const_cast<void*>(tensor.const_data_ptr()), span * tensor.itemsize()};
}

inline bool IsLeftToFramework(const Route& route, int position) {
  return std::any_of(route.fallbacks.begin(), route.fallbacks.end(),
                     [&](const Fallback& left) { return left.output == position; });
}

// Appends the route's results to the tensors, and computes them. False if the framework has to.
inline bool RunKernels(const Route& route, Tensors* tensors, c10::Device device) {
  const c10::DeviceGuard guard(device);  // TVM would leave the kernel's device current
  for (const auto& [position, layout] : route.copies) {
    at::Tensor& tensor = (*tensors)[position];
    const bool fits = !Reads(route, position) || tensor.strides() == c10::IntArrayRef(layout.strides);
    if (!fits) tensor = CopyTo(layout, tensor);
  }
  for (const std::optional<Layout>& layout : route.results) {
    const bool is_ours = layout && !IsLeftToFramework(route, tensors->size());
    tensors->push_back(is_ours ? NewTensor(*layout, device) : at::Tensor());
  }
  c10::SmallVector<Array, 16> arrays;
  for (const at::Tensor& tensor : *tensors) arrays.push_back(ArrayOf(tensor));

  c10::DataPtr scratch;
  c10::Allocator* allocator = device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                                               : c10::GetAllocator(c10::kCPU);
  const Execution execution{arrays.data(), device.index(), CurrentStream(device),
                            [&](size_t bytes) {
                              scratch = allocator->allocate(bytes);
                              return scratch.get();
                            }};
  if (!execution.CanRun(route)) return false;
  execution.Run(route);
  return true;
}

// Marks a node of PyTorch's own that a tvmops function made, whose gradients keep that call's mode.
struct PinnedMode final : torch::autograd::FunctionPreHook {
  explicit PinnedMode(Mode mode) : mode(mode) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    return grads;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

  const Mode mode;
};

}  // namespace tvmops
