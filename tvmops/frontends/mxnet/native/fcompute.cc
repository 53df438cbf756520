// Takes the place of operators' compute functions, below autograd and the graph executors, and
// keeps the originals.
#include "onednn.h"
#include "signatures.h"

namespace tvmops {
namespace {

// Among a route's arrays. Builds differ in how many inputs an operator has.
constexpr int kFirstOutput = 8;

const mxnet::TShape& ShapeOf(const TBlob& blob) { return blob.shape_; }
const mxnet::TShape& ShapeOf(const NDArray& array) { return array.shape_; }
int DtypeOf(const TBlob& blob) { return blob.type_flag_; }
int DtypeOf(const NDArray& array) { return array.dtype_; }
int DtypeOf(int dtype) { return dtype; }
bool IsSparse(const TBlob&) { return false; }
bool IsSparse(const NDArray& array) { return array.storage_type_ > mxnet::kDefaultStorage; }

// A forward operator's first output may have been asked for in another dtype.
template <typename Item>
int CommonDtype(const Signatures& signatures, const std::vector<Item>& inputs, const Item* output) {
  if (signatures.has_mixed_dtypes()) return DtypeOf(inputs[0]);
  const int dtype = DtypeOf(output ? *output : inputs[0]);
  for (const Item& input : inputs) {
    if (DtypeOf(input) != dtype) return kMixedDtypes;
  }
  return dtype;
}

// `Item` is TBlob for an FCompute, and NDArray for an FComputeEx.
template <typename Item>
class Compute {
 public:
  using Items = std::vector<Item>;
  using Requests = std::vector<OpReqType>;
  using Function = std::function<void(const NodeAttrs&, const OpContext&, const Items&,
                                      const Requests&, const Items&)>;

  static void Replace(const Op* op, const char* attribute, Signatures* signatures,
                      Signatures::Site site, Counter* unprepared) {
    if (Function* function = Attribute<Function>(op, attribute)) {
      const auto* registry = &Op::GetAttr<Function>(attribute);
      *function = Compute(new Slot{*function, op, registry, signatures, site, unprepared});
    }
  }

  // MXNet copies the function out of its registry when it queues the operator or binds an executor.
  // That is the one moment on the calling thread that every call has, so the mode is taken then.
  Compute(const Compute& other) : slot_(other.slot_), mode_(other.mode_), entry_(other.entry_) {
    if ((*slot_->registry)[slot_->op].template target<Compute>() != &other) return;
    mode_ = kBypass;
    if (!PyGILState_GetThisThreadState()) return;  // one of MXNet's threads
    AsMxnetError([&] {
      if (IsPatched() && !ModeOverride()) mode_ = ThreadMode();
      entry_ = slot_->signatures->Prepare(slot_->site, mode_);
    });
  }
  Compute(Compute&&) = default;

  void operator()(const NodeAttrs& attrs, const OpContext& context, const Items& inputs,
                  const Requests& requests, const Items& outputs) {
    const bool is_undone = std::exchange(has_run_, true) && !IsPatched();  // in a static executor
    const Mode pinned = PinnedMode(attrs), mode = pinned ? pinned : is_undone ? kBypass : mode_;
    const Route* route = mode == kBypass ? nullptr : RouteOf(attrs, context, inputs, outputs, mode);
    if (!route || !Serve(*route, attrs, context, inputs, requests, outputs)) {
      slot_->original(attrs, context, inputs, requests, outputs);
    }
  }

 private:
  struct Slot {
    Function original;
    const Op* op;
    const nnvm::OpMap<Function>* registry;
    Signatures* signatures;
    Signatures::Site site;
    Counter* unprepared;
  };

  explicit Compute(const Slot* slot) : slot_(slot) {}

  const Route* RouteOf(const NodeAttrs& attrs, const OpContext& context, const Items& inputs,
                       const Items& outputs, Mode mode) {
    const Signatures::Site site = slot_->site;
    auto is_sparse = [](const Item& item) { return IsSparse(item); };
    Key key;
    slot_->signatures->PutSite(&key, site, mode);
    key.Put(CommonDtype(*slot_->signatures, inputs, site.is_backward ? nullptr : &outputs[0]));
    slot_->signatures->PutShapes(&key, attrs, site.is_backward,
                                 [&](int i) -> const mxnet::TShape& { return ShapeOf(inputs[i]); });
    slot_->signatures->PutTraining(&key, context.is_train);
    if (!key.fits() || std::any_of(inputs.begin(), inputs.end(), is_sparse) ||
        std::any_of(outputs.begin(), outputs.end(), is_sparse)) {
      return Count(slot_->unprepared), nullptr;
    }
    // An executor keeps its first answer, even none, since temp space must not grow in a capture.
    if (!entry_ || entry_->bytes() != key.bytes()) {
      entry_ = Find(key);
      if (!entry_) {
        slot_->signatures->Miss(key);
        entry_ = std::make_shared<Entry>(Entry{{key.begin(), key.end()}, nullptr});
      }
    }
    if (!entry_->route) return Count(slot_->unprepared), nullptr;
    for (const auto& [index, own] : entry_->route->other_gpus) {
      if (index == context.run_ctx.ctx.dev_id) return own.get();
    }
    return entry_->route.get();
  }

  // False if the call is yet to be made.
  bool Serve(const Route& route, const NodeAttrs& attrs, const OpContext& context,
             const Items& inputs, const Requests& requests, const Items& outputs) const {
    bool leaves_some = false;
    for (const Fallback& left : route.fallbacks) {
      if (left.output != kScratch && requests[left.output - kFirstOutput] == mxnet::kNullOp) {
        continue;
      }
      Count(left.calls);
      leaves_some = true;
    }
    auto fall_back = [&](const Requests& wanted) {
      const Stopwatch stopwatch(route, context.run_ctx.ctx.dev_mask() == kCpu);
      slot_->original(attrs, context, inputs, wanted, outputs);
    };
    if (route.steps.empty()) return fall_back(requests), true;

    Items copies;
    if (!LeaveOneDnn(route, inputs, requests, outputs, &copies)) return CountDetours(route), false;
    Array arrays[kMostArrays];
    const Items& plain = copies.empty() ? inputs : copies;
    for (size_t i = 0; i < inputs.size(); ++i) arrays[i] = ArrayOf(plain[i]);
    for (size_t i = 0; i < outputs.size(); ++i) {
      arrays[kFirstOutput + i] = ArrayOf(outputs[i], requests[i]);
    }
    const Execution execution = ExecutionIn(context, arrays);
    if (!execution.CanRun(route)) return CountDetours(route), false;

    // Only the first output can share an input's memory, so whoever writes it goes last.
    auto leave_the_rest = [&] {
      if (!std::exchange(leaves_some, false)) return;
      Requests rest(requests.size(), mxnet::kNullOp);
      for (const Fallback& left : route.fallbacks) {
        rest[left.output - kFirstOutput] = requests[left.output - kFirstOutput];
      }
      fall_back(rest);
    };
    // Otherwise MXNet goes first: its im2col convolution adds to a gradient that was not asked for.
    auto is_written = [&](const Array& input) { return input.data == arrays[kFirstOutput].data; };
    if (std::none_of(arrays, arrays + inputs.size(), is_written)) leave_the_rest();
    for (const Step& step : route.steps) {
      if (step.arrays[step.launch.inputs] == kFirstOutput) leave_the_rest();
      AsMxnetError([&] { execution.Run(route, step); });
    }
    leave_the_rest();
    return true;
  }

  const Slot* slot_;
  Mode mode_ = kBypass;
  std::shared_ptr<const Entry> entry_;
  bool has_run_ = false;
};

// Calls `then(attrs, inputs, outputs)` after each inference that succeeds.
template <typename Declared, typename Items, typename Then>
void Watch(const Op* op, const char* attribute, Then then) {
  using Argument = PointerArgument<Items>;
  using Inference = std::function<bool(const NodeAttrs&, Argument, Argument)>;
  auto* inference = reinterpret_cast<Inference*>(Attribute<Declared>(op, attribute));
  CHECK(inference) << op->name << " has no " << attribute;
  *inference = [original = *inference, then](const NodeAttrs& attrs, Argument in, Argument out) {
    const bool is_known = original(attrs, in, out);
    if (is_known) then(attrs, Pointee(in), Pointee(out));
    return is_known;
  };
}

void ReplaceCompute(const Op* op, Signatures* signatures, bool is_backward, Counter* unprepared) {
  for (const bool on_gpu : {false, true}) {
    Compute<TBlob>::Replace(op, ComputeName(on_gpu), signatures, {is_backward, on_gpu}, unprepared);
  }
  Compute<NDArray>::Replace(op, "FComputeEx<cpu>", signatures, {is_backward, false}, unprepared);
}

// Kernels may need a workspace where MXNet's own ask for none.
void GiveTempSpace(const Op* op) {
  if (Attribute<mxnet::FResourceRequest>(op, "FResourceRequest")) return;
  *Attribute<mxnet::FResourceRequest>(op, "FResourceRequest", true) = [](const NodeAttrs& attrs) {
    const bool may_serve = IsPatched() || PinnedMode(attrs);
    return may_serve ? AskForTempSpace(attrs) : std::vector<mxnet::ResourceRequest>();
  };
}

}  // namespace
}  // namespace tvmops

#pragma GCC visibility push(default)

extern "C" void tvmops_use_one_dnn(const tvmops::OneDnn* functions) {
  tvmops::one_dnn = *functions;
}

// For good: executors keep copies of what they were bound with.
extern "C" const char* tvmops_replace(int hook, int number, const tvmops::Replacement* replacement,
                                      tvmops::Counter* unprepared) try {
  using namespace tvmops;
  auto* signatures = new Signatures(hook, number, *replacement);
  const Op* forward = Op::Get(replacement->forward);
  Watch<mxnet::FInferShape, mxnet::ShapeVector>(
      forward, "FInferShape", [signatures](const NodeAttrs& attrs, const auto& in, const auto&) {
        signatures->NoteShapes(attrs, in);
      });
  Watch<nnvm::FInferType, std::vector<int>>(
      forward, "FInferType", [signatures](const NodeAttrs& attrs, const auto& in, const auto& out) {
        signatures->NoteDtype(attrs, CommonDtype(*signatures, in, &out[0]));
      });
  for (const char* name : {replacement->forward, replacement->backward}) {
    if (!name) continue;
    ReplaceCompute(Op::Get(name), signatures, name == replacement->backward, unprepared);
    const bool is_elementwise = !replacement->backward && !*replacement->parameters;
    if (!is_elementwise) GiveTempSpace(Op::Get(name));
  }
  return nullptr;
} catch (const dmlc::Error& error) {
  return strdup(error.what());
}

#pragma GCC visibility pop
