// Takes the place of ATen's backend kernels, below autograd and autocast, and keeps the originals.
#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "tensors.h"

namespace tvmops {
namespace {

// Read back by `arguments` in tensors.py.
enum Tag { kNone, kTensor, kInteger, kFloat, kList };

bool PutArgument(Key* key, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    if (!IsOrdinary(value.toTensor())) return false;
    key->Put(kTensor);
    PutTensor(key, value.toTensor());
  } else if (value.isNone() || value.isTensor()) {
    key->Put(kNone);
  } else if (value.isInt() || value.isBool()) {
    key->Put(kInteger, value.isInt() ? value.toInt() : value.toBool());
  } else if (value.isDouble()) {
    key->Put(kFloat);
    key->PutFloat(value.toDouble());
  } else if (value.isList()) {
    key->Put(kList, value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) {
      if (!PutArgument(key, item)) return false;
    }
  } else {
    return false;
  }
  return true;
}

// On a GPU, autograd has threads of its own. They inherit what hook.py has stashed.
Mode ModeInBackward(const torch::autograd::Node& node) {
  for (const auto& hook : node.pre_hooks()) {
    if (const auto* pinned = dynamic_cast<const PinnedMode*>(hook.get())) return pinned->mode;
  }
  if (!IsPatched()) return kBypass;
  using Stash = at::impl::ThreadLocalPythonObjects;
  static const std::string kName = "tvmops mode";
  if (!Stash::contains(kName)) return ThreadMode();
  const c10::SafePyObject& number = *Stash::get(kName);
  const auto mode = reinterpret_cast<Mode>(PyLong_AsVoidPtr(number.ptr(&number.pyinterpreter())));
  return mode ? mode : ThreadMode();
}

class BackendKernel final : public c10::OperatorKernel {
 public:
  BackendKernel(const c10::OperatorHandle& op, c10::DispatchKey backend, int hook, int number)
      : original_(op.getComputedKernelForDispatchKey(backend)),
        hook_(hook),
        number_(number),
        count_(op.schema().arguments().size()),
        has_out_(op.schema().arguments().back().is_out()) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const Mode mode = ModeOfCall();
    if (mode == kBypass) return original_.callBoxed(op, keys, stack);
    ScopedMode counted_once(kBypass);
    if (!Serve(mode, op, keys, stack)) original_.callBoxed(op, keys, stack);
  }

 private:
  Mode ModeOfCall() const {
    if (const Mode override = ModeOverride()) return override;
    if (const auto node = torch::autograd::get_current_node()) return ModeInBackward(*node);
    return IsPatched() ? ThreadMode() : kBypass;
  }

  // False if the call is yet to be made.
  bool Serve(Mode mode, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
             c10::Stack* stack) const {
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, count_);
    const at::Tensor& first = arguments[0].toTensor();
    Key key;
    key.Put(hook_, number_, mode);
    // Python cannot see the guard, with which PyTorch's linear algebra turns TF32 off.
    bool is_usual = first.defined() && !(first.is_cuda() && at::NoTF32Guard::should_disable_tf32());
    if (is_usual) PutConditions(&key, first.device());
    for (const c10::IValue& each : arguments) is_usual = is_usual && PutArgument(&key, each);
    if (!is_usual || !key.fits()) (key = Key()).Put(hook_, number_, mode);

    const std::shared_ptr<const Entry> entry = FindOrDecide(key);
    const Route& route = *entry->route;
    for (const Fallback& fallback : route.fallbacks) Count(fallback.calls);
    if (route.steps.empty()) {
      const Stopwatch stopwatch(route, first.defined() && first.is_cpu());
      return original_.callBoxed(op, keys, stack), true;
    }

    Tensors tensors;
    for (const c10::IValue& each : arguments) {
      tensors.push_back(each.isTensor() ? each.toTensor() : at::Tensor());
    }
    if (has_out_) tensors.back().mutable_data_ptr();  // a lazy clone gets its own memory now
    if (!RunKernels(route, &tensors, first.device())) return CountDetours(route), false;
    if (!route.fallbacks.empty()) ComputeTheRest(route, op, keys, arguments, &tensors);
    torch::jit::drop(*stack, count_);
    stack->insert(stack->end(), tensors.begin() + count_ - has_out_, tensors.end());
    auto result = stack->end() - route.results.size();
    for (const std::optional<Layout>& layout : route.results) {
      if (layout && layout->dtype == kIntegerResult) *result = layout->sizes[0];
      ++result;
    }
    return true;
  }

  // A route splits only a backward operator whose last argument is the mask of its results.
  void ComputeTheRest(const Route& route, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      c10::ArrayRef<c10::IValue> arguments, Tensors* tensors) const {
    c10::Stack stack(arguments.begin(), arguments.end());
    for (const auto& [position, layout] : route.copies) stack[position] = (*tensors)[position];
    c10::List<bool> mask;
    for (size_t i = count_; i < tensors->size(); ++i) mask.push_back(IsLeftToFramework(route, i));
    stack.back() = mask;
    const Stopwatch stopwatch(route, arguments[0].toTensor().is_cpu());
    original_.callBoxed(op, keys, &stack);
    for (const Fallback& left : route.fallbacks) {
      (*tensors)[left.output] = stack[left.output - count_].toTensor();
    }
  }

  const c10::SafeKernelFunction original_;
  const int hook_, number_;
  const size_t count_;
  const bool has_out_;
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace
}  // namespace tvmops

#pragma GCC visibility push(default)

extern "C" void tvmops_use_cuda(decltype(tvmops::get_cuda_stream) get_stream) {
  tvmops::get_cuda_stream = get_stream;
}

// For good: PyTorch reads its table without a lock, so undoing would race with running calls.
extern "C" const char* tvmops_replace(int hook, int number, const char* name, const char* overload,
                                      bool only_on_gpu) try {
  using namespace tvmops;
  Silence silence;  // PyTorch warns of any override
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const std::string qualified = std::string("aten::") + name;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(qualified.c_str(), overload);
  for (const c10::DispatchKey backend : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    if (backend == c10::DispatchKey::CUDA ? !get_cuda_stream : only_on_gpu) continue;
    if (!op.hasComputedKernelForDispatchKey(backend)) continue;  // each has its own attention
    auto kernel = std::make_unique<BackendKernel>(op, backend, hook, number);
    auto* library = new torch::Library(torch::Library::IMPL, "aten", backend, __FILE__, __LINE__);
    library->impl(c10::toString(op.operator_name()).c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
  return nullptr;
} catch (const c10::Error& error) {
  return strdup(error.what_without_backtrace());
}

#pragma GCC visibility pop
