// Enough of CUDA to run the kernels' source on a CPU, a cluster at a time.
// Each thread is a fibre, which gives way only at a shuffle or a barrier.
#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <vector>

using std::max;
using std::min;
using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
using half = _Float16;
struct alignas(8) uint2 { uint words[2]; };
struct alignas(16) uint4 { uint words[4]; };
struct alignas(4) uint1 { uint word; };
using float2 = uint2;
using float4 = uint4;
using half2 = uint1;
using half4 = uint2;
using nv_bfloat162 = uint1;
using nv_bfloat164 = uint2;

struct nv_bfloat16 {
  uint16_t bits;
  nv_bfloat16() = default;
  nv_bfloat16(float value) {
    uint word;
    memcpy(&word, &value, 4);
    bits = value != value ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint word = uint{bits} << 16;
    float value;
    memcpy(&value, &word, 4);
    return value;
  }
};

static half __float2half_rn(float x) { return x; }
static nv_bfloat16 __float2bfloat16_rn(float x) { return x; }

struct Barrier { int arrived = 0, round = 0; };
struct Warp { Barrier barrier; char values[32 * 24]; };
struct Block {
  std::vector<uint> shared;
  Barrier barrier, warpgroups[8], named[16];
  Warp warps[32];
};
struct Thread {
  int index, rank, cluster_round;
  bool has_begun, is_done;
  ucontext_t start;
  jmp_buf resume;
};

constexpr int kRankShift = 24;  // in an address of a cluster's shared memory

static struct { int x; } threadIdx, blockIdx;
static std::vector<Block> blocks;
static std::function<void()> kernel;
static Barrier cluster;
static Thread* self;
static jmp_buf scheduler;
static int block_size;

static int Arrive(Barrier& barrier, int expected) {
  int round = barrier.round;
  if (++barrier.arrived == expected) barrier = {0, round + 1};
  return round;
}
static void Yield() {
  if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
}
static void Wait(Barrier& barrier, int round) {
  while (barrier.round == round) Yield();
}

#define BUILTIN(name) tvm_builtin_##name
static void BUILTIN(cuda_warp_sync)() {
  Barrier& barrier = blocks[self->rank].warps[self->index / 32].barrier;
  Wait(barrier, Arrive(barrier, 32));
}
template <class Value> static std::array<Value, 32> Exchange(Value own) {
  char* values = blocks[self->rank].warps[self->index / 32].values;
  std::array<Value, 32> all;
  memcpy(values + self->index % 32 * sizeof own, &own, sizeof own);
  BUILTIN(cuda_warp_sync)();
  memcpy(&all, values, sizeof all);
  BUILTIN(cuda_warp_sync)();
  return all;
}
static float __shfl_xor_sync(uint, float value, int bit, int) {
  return Exchange(value)[self->index % 32 ^ bit];
}
static float __shfl_sync(uint, float value, int lane, int) { return Exchange(value)[lane]; }
static int __shfl_sync(uint, int same_in_every_lane, int, int) { return same_in_every_lane; }
static float* Shared(int offset) { return reinterpret_cast<float*>(&blocks[self->rank].shared[offset]); }
static float max(float a, float b) { return fmaxf(a, b); }
static float min(float a, float b) { return fminf(a, b); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static uint __funnelshift_r(uint low, uint high, uint bits) {
  return (uint64_t{high} << 32 | low) >> bits;
}
static float ex2_approx(float x) { return exp2f(x); }
static float rcp_approx(float x) { return 1 / x; }

static void BUILTIN(cuda_cta_sync)() {
  Barrier& barrier = blocks[self->rank].barrier;
  Wait(barrier, Arrive(barrier, block_size));
}
static int named_barrier_arrive(uint name, uint count) { return Arrive(blocks[self->rank].named[name], count); }
static void named_barrier_sync(uint name, uint count) {
  Wait(blocks[self->rank].named[name], named_barrier_arrive(name, count));
}
static void cluster_arrive() { self->cluster_round = Arrive(cluster, block_size * blocks.size()); }
static void cluster_wait() { Wait(cluster, self->cluster_round); }
static uint BUILTIN(cluster_ctaid_x)() { return self->rank; }
static uint BUILTIN(cuda_cvta_generic_to_shared)(void* address) {
  return static_cast<char*>(address) - reinterpret_cast<char*>(Shared(0));
}
static void map_to_rank(uint& remote, uint local, uint rank) { remote = rank << kRankShift | local; }
static void store_in_cluster(uint at, float value) {
  memcpy(&blocks[at >> kRankShift].shared[at % (1 << kRankShift) / 4], &value, 4);
}

static void RunThread() {
  kernel();
  self->is_done = true;
  _longjmp(scheduler, 1);
}

static void Resume(Thread& thread, int first_block) {
  self = &thread;
  threadIdx.x = thread.index, blockIdx.x = first_block + thread.rank;
  if (_setjmp(scheduler)) return;
  if (thread.has_begun) _longjmp(thread.resume, 1);
  thread.has_begun = true;
  setcontext(&thread.start);
}

// A warp goes as far as it can alone, so that a missing barrier shows.
static void RunAhead(Thread* lanes, int count, int first_block) {
  const Barrier& barrier = blocks[lanes->rank].warps[lanes->index / 32].barrier;
  for (int round = -1; round != barrier.round;) {
    round = barrier.round;
    for (int lane = 0; lane < count; ++lane) {
      if (!lanes[lane].is_done) Resume(lanes[lane], first_block);
    }
  }
}

static void Launch(int grid, int cluster_size, int threads, int shared_bytes,
                   std::function<void()> function) {
  constexpr size_t kStack = 1 << 17;
  std::unique_ptr<char[]> stacks(new char[kStack * cluster_size * threads]);
  kernel = function, block_size = threads;
  for (int first = 0; first < grid; first += cluster_size) {
    blocks.assign(cluster_size, {std::vector<uint>(shared_bytes / 4, ~0u)}), cluster = {};
    std::vector<Thread> team(cluster_size * threads);
    for (int i = 0; i < int(team.size()); ++i) {
      team[i].index = i % threads, team[i].rank = i / threads;
      getcontext(&team[i].start);
      team[i].start.uc_stack = {&stacks[i * kStack], 0, kStack};
      makecontext(&team[i].start, RunThread, 0);
    }
    while (!std::all_of(team.begin(), team.end(), [](Thread& each) { return each.is_done; })) {
      for (int rank = 0; rank < cluster_size; ++rank) {
        for (int turn = 0, warps = (threads + 31) / 32; turn < warps; ++turn) {
          const int warp = first / cluster_size % 2 ? warps - 1 - turn : turn;
          RunAhead(&team[rank * threads + 32 * warp], min(32, threads - 32 * warp), first);
        }
      }
    }
  }
}
