// The instructions of the GEMM and attention kernels, from their descriptions in the PTX manual.
// cp.async spoils its target at once, and copies as late as it may. TMA and wgmma finish at once.
#include <deque>

#include "emulated_cuda.h"

static char* Byte(uint address) {
  return reinterpret_cast<char*>(blocks[address >> kRankShift].shared.data()) + address % (1 << kRankShift);
}
static uint Own(uint address) { return self->rank << kRankShift | address; }
static void Require(bool holds) {
  if (!holds) __builtin_trap();
}

template <class Half> static float Read(const void* where) {
  Half value;
  memcpy(&value, where, 2);
  return value;
}
template <class Half> static void pack_pair(uint& word, float high, float low) {
  Half both[] = {Half(low), Half(high)};
  memcpy(&word, both, 4);
}
static void store_word(uint address, uint word) { memcpy(Byte(Own(address)), &word, 4); }
static void load_words(uint& word, uint address) { memcpy(&word, Byte(Own(address)), 4); }
static void load_words(uint& low, uint& high, uint address) {
  Require(address % 8 == 0);
  load_words(low, address), load_words(high, address + 4);
}
static void load_words(uint& a, uint& b, uint& c, uint& d, uint address) {
  Require(address % 16 == 0);
  load_words(a, b, address), load_words(c, d, address + 8);
}
template <class... Words> static void store_global(const void* to, Words... words) {
  const uint all[] = {__builtin_bit_cast(uint, words)...};
  Require(uintptr_t(to) % sizeof all == 0);
  memcpy(const_cast<void*>(to), all, sizeof all);
}
template <class... Words> static void store_shared(uint to, Words... words) {
  store_global(Byte(Own(to)), words...);
}
static uint elect() { return self->index % 32 == 0; }
static void nothing(...) {}

// TF32 is float32 with 10 bits of mantissa. The tensor cores ignore the other 13.

constexpr uint kBelowTf32 = (1 << 13) - 1;

static double Tf32(uint word) { return __builtin_bit_cast(float, word & ~kBelowTf32); }
static void RoundToTf32(uint& word, float value, bool ties_to_even) {
  const uint bits = __builtin_bit_cast(uint, value), is_even = ~bits >> 13 & 1;
  word = (value != value ? 0x7FFFFFFF : bits + (1 << 12) - (ties_to_even & is_even)) & ~kBelowTf32;
}
static void round_to_tf32_rn(uint& word, float value) { RoundToTf32(word, value, true); }
static void round_to_tf32_rna(uint& word, float value) { RoundToTf32(word, value, false); }

// Of a warp's 16x8 A, register 0 has row `lane / 4` and column `lane % 4`. Odd registers are 8 rows
// further down, and the last two are 4 columns to the right.
template <class Lanes> static double Tf32OfA(const Lanes& lanes, int row, int k) {
  return Tf32(lanes[row % 8 * 4 + k % 4][row / 8 + k / 4 * 2]);
}

// cp.async, ldmatrix, stmatrix and mma.sync

struct Copy { uint to; const void* from; uint size; };
static std::deque<std::vector<Copy>> copy_groups[8][1024];

static void copy_async(uint to, const void* from, uint size) {
  auto& groups = copy_groups[self->rank][self->index];
  Require(to % 16 == 0 && (!size || uintptr_t(from) % 16 == 0));
  Require(to < 4 * blocks[self->rank].shared.size());
  memset(Byte(Own(to)), 0xFF, 16);
  if (groups.empty()) groups.emplace_back();
  groups.back().push_back({to, from, size});
}
static void commit_copies() {
  auto& groups = copy_groups[self->rank][self->index];
  groups.resize(max<size_t>(groups.size(), 1) + 1);
}
static void await_copies(size_t unfinished) {
  for (auto& groups = copy_groups[self->rank][self->index]; groups.size() > unfinished + 1; groups.pop_front()) {
    for (auto [to, from, size] : groups.front()) memcpy(memset(Byte(Own(to)), 0, 16), from, size);
  }
}

template <bool kTransposed>
static void load_matrices(uint& a, uint& b, uint& c, uint& d, uint address) {
  const int lane = self->index % 32;
  const auto rows = Exchange(address);
  uint* words[] = {&a, &b, &c, &d};
  for (int other = lane & ~7; other < lane; ++other) Require((rows[other] ^ address) % 128);  // no bank conflict
  Require(address % 16 == 0);
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int own = 0; own < 2; ++own) {
      int row = lane / 4, column = lane % 4 * 2 + own;
      if (kTransposed) std::swap(row, column);
      memcpy(reinterpret_cast<char*>(words[matrix]) + 2 * own, Byte(Own(rows[8 * matrix + row])) + 2 * column, 2);
    }
  }
}

// Each eight lanes name the rows of one matrix. Of each, a lane has two neighbours in row `lane / 4`.
static void store_matrices(uint address, uint a, uint b, uint c, uint d) {
  const int lane = self->index % 32;
  const auto rows = Exchange(address);
  const uint words[] = {a, b, c, d};
  for (int other = lane & ~7; other < lane; ++other) Require((rows[other] ^ address) % 128);  // no bank conflict
  Require(address % 16 == 0);
  for (int matrix = 0; matrix < 4; ++matrix) store_word(rows[8 * matrix + lane / 4] + lane % 4 * 4, words[matrix]);
}

template <class Half>
static void mma(float& d0, float& d1, float& d2, float& d3, uint a0, uint a1, uint a2, uint a3,
                uint b0, uint b1, float, float, float, float) {
  struct Fragments { Half a[4][2], b[2][2]; } own;
  const uint words[] = {a0, a1, a2, a3, b0, b1};
  memcpy(&own, words, sizeof own);
  const auto lanes = Exchange(own);
  float* sums[] = {&d0, &d1, &d2, &d3};
  for (int i = 0; i < 4; ++i) {
    const int row = self->index % 32 / 4, column = self->index % 4 * 2 + i % 2;
    double sum = *sums[i];
    for (int k = 0; k < 16; ++k) {
      sum += double{float(lanes[4 * row + k % 8 / 2].a[i / 2 + k / 8 * 2][k % 2])} *
             float(lanes[4 * column + k % 8 / 2].b[k / 8][k % 2]);
    }
    *sums[i] = sum;
  }
}

static void mma_tf32(float& d0, float& d1, float& d2, float& d3, uint a0, uint a1, uint a2, uint a3,
                     uint b0, uint b1, float, float, float, float) {
  const auto lanes = Exchange(std::array<uint, 6>{a0, a1, a2, a3, b0, b1});
  float* sums[] = {&d0, &d1, &d2, &d3};
  for (int i = 0; i < 4; ++i) {
    const int row = self->index % 32 / 4 + i / 2 * 8, column = self->index % 4 * 2 + i % 2;
    double sum = *sums[i];
    for (int k = 0; k < 8; ++k) sum += Tf32OfA(lanes, row, k) * Tf32(lanes[4 * column + k % 4][4 + k / 4]);
    *sums[i] = sum;
  }
}

// mbarrier

struct MBarrier { int32_t bytes; uint8_t expected, pending, phase; };
static MBarrier& MBarrierAt(uint address) { return *reinterpret_cast<MBarrier*>(Byte(address)); }

static void Update(MBarrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.expected, barrier.phase ^= 1;
}
static void barrier_init(uint at, uint8_t count) { MBarrierAt(Own(at)) = {0, count, count, 0}; }
static void barrier_arrive(uint at, int bytes = 0) { Update(MBarrierAt(Own(at)), 1, bytes); }
static void barrier_arrive_in_cluster(uint at) { Update(MBarrierAt(at), 1, 0); }
static void BUILTIN(cuda_mbarrier_wait)(void* barrier, int phase) {
  while (static_cast<MBarrier*>(barrier)->phase == phase) Yield();
}
static void send_accumulators(uint to, float a, float b, float c, float d, uint barrier) {
  const float sums[] = {a, b, c, d};
  memcpy(Byte(to), sums, sizeof sums);
  Update(MBarrierAt(barrier), 0, -16);
}
static void load_accumulators(float& a, float& b, float& c, float& d, uint from) {
  const float* sums = reinterpret_cast<float*>(Byte(Own(from)));
  a = sums[0], b = sums[1], c = sums[2], d = sums[3];
}

// TMA and wgmma

constexpr int kTfloat32 = 11;  // of CUtensorMapDataType

struct CUtensorMap {
  char* data;
  uint64_t strides[3];
  int sizes[4], rows, row_axis, item_bytes, dtype, first[2], last[2], steps[2];

  // Null outside the tensor.
  char* At(const int (&place)[4]) const {
    for (int axis = 0; axis < 4; ++axis) {
      if (place[axis] < 0 || place[axis] >= sizes[axis]) return nullptr;
    }
    return data + item_bytes * place[0] + place[1] * strides[0] + place[2] * strides[1] + place[3] * strides[2];
  }
};

static uint Swizzled(uint address) { return address ^ (address >> 7 & 7) << 4; }

static void Describe(CUtensorMap* map, int dtype, char* data, const int64_t* sizes, const int64_t* strides,
                     const int64_t* box) {
  const int item_bytes = 128 / box[0];  // the swizzle's span
  Require(box[0] == 32 || (box[0] == 64 && dtype != kTfloat32));
  Require(uintptr_t(data) % 16 == 0 && box[1] * box[2] <= 256 && box[3] == 1);
  *map = {data, {}, {}, int(box[1] * box[2]), box[1] > 1 ? 1 : 2, item_bytes, dtype};
  for (int axis = 0; axis < 4; ++axis) Require((map->sizes[axis] = sizes[axis]) > 0);
  for (int axis = 0; axis < 3; ++axis) Require((map->strides[axis] = strides[axis]) % 16 == 0);
}

// The sizes, strides, box, steps, four options and type.
extern "C" void describe_tiles(CUtensorMap* map, char* data, const int64_t* numbers) {
  Describe(map, numbers[19], data, numbers, numbers + 4, numbers + 7);
}

extern "C" int cuTensorMapEncodeIm2col(CUtensorMap* map, int dtype, uint, char* data, const int64_t* sizes,
                                       const int64_t* strides, const int* first, const int* last,
                                       uint channels, uint pixels, const int* steps) {
  const int64_t box[] = {channels, pixels, 1, 1};
  Describe(map, dtype, data, sizes, strides, box);
  for (int axis = 0; axis < 2; ++axis) {
    Require(first[axis] == int8_t(first[axis]) && last[axis] == int8_t(last[axis]));
    Require(first[axis] < sizes[axis + 1] + last[axis] && steps[axis + 1] <= 8);
  }
  std::copy_n(first, 2, map->first), std::copy_n(last, 2, map->last), std::copy_n(steps + 1, 2, map->steps);
  return 0;
}

static void Deliver(const CUtensorMap& map, uint to, uint barrier, uint mask, int first_column,
                    std::function<char*(int, int)> element) {
  const int size = map.item_bytes, width = 128 / size;
  Require(to % 1024 == 0 && first_column * size % 16 == 0);
  for (uint rank = 0; rank < blocks.size(); ++rank) {
    if (!(mask >> rank & 1)) continue;
    for (int i = 0; i < map.rows * width; ++i) {
      uint value = 0;
      if (const char* from = element(i / width, first_column + i % width)) memcpy(&value, from, size);
      if (map.dtype == kTfloat32) round_to_tf32_rn(value, __builtin_bit_cast(float, value));
      memcpy(Byte(rank << kRankShift | Swizzled(to + size * i)), &value, size);
    }
    Update(MBarrierAt(rank << kRankShift | barrier), 0, -128 * map.rows);
  }
}

static void load_box(uint to, const void* tensor, int x, int y, int z, int w, uint barrier,
                     uint mask = 1 << self->rank) {
  const auto& map = *static_cast<const CUtensorMap*>(tensor);
  Deliver(map, to, barrier, mask, x, [&](int row, int column) {
    return map.row_axis == 1 ? map.At({column, y + row, z, w}) : map.At({column, y, z + row, w});
  });
}

static void load_im2col(uint to, const void* tensor, int channel, int x, int y, int sample,
                         uint barrier, int shift_x, int shift_y, uint mask = 1 << self->rank) {
  const auto& map = *static_cast<const CUtensorMap*>(tensor);
  Require(map.first[0] <= x && x < map.sizes[1] + map.last[0] && shift_x < 256);
  Require(map.first[1] <= y && y < map.sizes[2] + map.last[1] && shift_y < 256);
  std::vector<std::array<int, 3>> pixels;
  for (int row = 0; row < map.rows; ++row) {
    pixels.push_back({x + shift_x, y + shift_y, sample});
    if ((x += map.steps[0]) < map.sizes[1] + map.last[0]) continue;
    x = map.first[0];
    if ((y += map.steps[1]) < map.sizes[2] + map.last[1]) continue;
    y = map.first[1], ++sample;
  }
  Deliver(map, to, barrier, mask, channel, [&](int row, int column) {
    return map.At({column, pixels[row][0], pixels[row][1], pixels[row][2]});
  });
}

static void store_box(const void* tensor, int x, int y, int z, int w, uint from) {
  const auto& map = *static_cast<const CUtensorMap*>(tensor);
  const int size = map.item_bytes, width = 128 / size;
  Require(from % 1024 == 0 && map.row_axis == 1 && map.dtype != kTfloat32 && x * size % 16 == 0);
  for (int i = 0; i < map.rows * width; ++i) {
    if (char* to = map.At({x + i % width, y + i / width, z, w})) memcpy(to, Byte(Own(Swizzled(from + size * i))), size);
  }
}

// Where an element of a matrix is. `k` counts 16-bit elements.
static const char* Described(uint64_t descriptor, bool is_transposed, int along, int k) {
  const uint start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
  const uint stride = (descriptor >> 32 & 0x3FFF) << 4;
  const uint offset = is_transposed ? along / 64 * leading + along % 64 * 2 + k / 8 * stride + k % 8 * 128
                                    : along / 8 * stride + along % 8 * 128 + 2 * k;
  Require(descriptor >> 62 == 1);
  return Byte(Own(Swizzled(start + offset)));
}
static double DescribedTf32(uint64_t descriptor, int along, int k) {
  return Tf32(*reinterpret_cast<const uint*>(Described(descriptor, false, along, 2 * k)));
}

// The operands that follow a wgmma's accumulators.
template <int kCount, class... Operands> static std::array<uint64_t, kCount> Last(Operands&... operands) {
  const uint64_t numbers[] = {uint64_t(operands)...};
  std::array<uint64_t, kCount> last;
  std::copy_n(std::end(numbers) - kCount, kCount, last.begin());
  return last;
}

template <class Product> static void Accumulate(float* sums, int columns, int depth, bool adds, Product product) {
  for (int i = 0; i < columns / 2; ++i) {
    const int row = self->index % 128 / 32 * 16 + self->index % 32 / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + self->index % 4 * 2 + i % 2;
    double sum = adds ? sums[i] : 0;
    for (int k = 0; k < depth; ++k) sum += product(row, column, k);
    sums[i] = sum;
  }
}

template <class Half, int kColumns, bool kTransposeA, bool kTransposeB, class... Operands>
static void wgmma(float& first_sum, Operands&&... operands) {
  const auto [a, b, adds] = Last<3>(operands...);
  Accumulate(&first_sum, kColumns, 16, adds, [a = a, b = b](int row, int column, int k) {
    return double{Read<Half>(Described(a, kTransposeA, row, k))} * Read<Half>(Described(b, kTransposeB, column, k));
  });
}

// A warp's A is laid out as for mma.sync.
template <class Half, int kColumns, bool kTransposeB, class... Operands>
static void wgmma_rs(float& first_sum, Operands&&... operands) {
  const auto [a0, a1, a2, a3, b, adds] = Last<6>(operands...);
  const auto lanes = Exchange(std::array<uint, 4>{uint(a0), uint(a1), uint(a2), uint(a3)});
  Accumulate(&first_sum, kColumns, 16, adds, [&lanes, b = b](int row, int column, int k) {
    const uint word = lanes[row % 8 * 4 + k % 8 / 2][row % 16 / 8 + k / 8 * 2] >> k % 2 * 16;
    return double{Read<Half>(&word)} * Read<Half>(Described(b, kTransposeB, column, k));
  });
}

template <int kColumns, class... Operands> static void wgmma_tf32_ss(float& first_sum, Operands&&... operands) {
  const auto [a, b, adds] = Last<3>(operands...);
  Accumulate(&first_sum, kColumns, 8, adds, [a = a, b = b](int row, int column, int k) {
    return DescribedTf32(a, row, k) * DescribedTf32(b, column, k);
  });
}

template <int kColumns, class... Operands> static void wgmma_tf32_rs(float& first_sum, Operands&&... operands) {
  const auto [a0, a1, a2, a3, b, adds] = Last<6>(operands...);
  const auto lanes = Exchange(std::array<uint, 4>{uint(a0), uint(a1), uint(a2), uint(a3)});
  Accumulate(&first_sum, kColumns, 8, adds, [&lanes, b = b](int row, int column, int k) {
    return Tf32OfA(lanes, row % 16, k) * DescribedTf32(b, column, k);
  });
}

// A warpgroup's instructions finish together.
static void await_wgmma() {
  Barrier& barrier = blocks[self->rank].warpgroups[self->index / 128];
  Wait(barrier, Arrive(barrier, 128));
}
