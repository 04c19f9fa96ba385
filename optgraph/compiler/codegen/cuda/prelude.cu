// What the generated kernels need. NVRTC needs no headers for it.

#ifdef __CUDACC__
#ifdef __CUDACC_RTC__
// A long has only 32 bits on Windows.
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
#include <stdint.h>
#endif
// So that accesses are ld.global and st.global, not generic.
__device__ inline void *global_pointer(int64_t address) { return __cvta_global_to_generic(address); }
__device__ inline float widen_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
__device__ inline unsigned short round_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
template <class T> __device__ inline T exchange(T x, int distance) { return __shfl_xor_sync(~0u, x, distance); }
#endif
#define uint unsigned int
#define uchar unsigned char
#define ushort unsigned short
#define CUDART_INF_F __uint_as_float(0x7f800000)
#define CUDART_INF ((double)CUDART_INF_F)

__device__ inline int block_size() { return blockDim.x; }
// The low bytes, or the low halves, of two words side by side. No other bit of either matters.
__device__ inline uint join_8_bits(uint low, uint high) { return __byte_perm(low, high, 0x0040); }
__device__ inline uint join_16_bits(uint low, uint high) { return __byte_perm(low, high, 0x5410); }
// Less the limit, the numbers under it wrap around, and so exceed all the others.
__device__ inline int larger_below(uint best, uint x, uint limit) { return max(best - limit, x - limit) + limit; }

// Changes some words of a step's tables. They travel with the launch, so the host need keep nothing.
// runtime/backends/cuda_uploads.py fills this in.
struct Words {
  int64_t count, addresses[255], values[255];
};

extern "C" __global__ void write_words(Words w) {
  if (threadIdx.x < w.count) *(int64_t *)global_pointer(w.addresses[threadIdx.x]) = w.values[threadIdx.x];
}

// Copies, converts or adds up arrays of any strides, for the runtime. No step depends on it.
// The types are numbered as in runtime/arrays/cuda.py.
struct Copy {
  int64_t target, source, count, rank, target_type, source_type, add;
  int64_t shape[32], target_strides[32], source_strides[32];
};

__device__ inline double load_any(void *at, int64_t type) {
  if (type == 0) return widen_half(*(ushort *)at);
  if (type == 1) return __uint_as_float((uint)*(ushort *)at << 16);
  return type == 2 ? *(float *)at : *(double *)at;
}

__device__ inline void store_any(void *at, int64_t type, double x) {
  uint bits = __float_as_uint((float)x);
  if (type == 0) *(ushort *)at = round_half((float)x);
  if (type == 1) *(ushort *)at = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (type == 2) *(float *)at = (float)x;
  if (type == 3) *(double *)at = x;
}

extern "C" __global__ void copy_strided(Copy c) {
  int64_t index = (int64_t)blockIdx.x * blockDim.x + threadIdx.x, target = c.target, source = c.source;
  if (index >= c.count) return;
  for (int axis = c.rank - 1; axis >= 0; axis--) {
    target += index % c.shape[axis] * c.target_strides[axis];
    source += index % c.shape[axis] * c.source_strides[axis];
    index /= c.shape[axis];
  }
  double x = load_any(global_pointer(source), c.source_type);
  void *at = global_pointer(target);
  store_any(at, c.target_type, c.add ? x + load_any(at, c.target_type) : x);
}

// Adds a sparse gradient's values to the sums of their rows, with a thread for each element of those.
// `SumRowsCall` in format/summing.py describes the first words, and `RowSum` in plan.py their target.
struct RowSum {
  int64_t count, rows, sums, positions;
};
struct SumRows {
  int64_t row_sum, values, bounds, order, row_length, kept, value_type, sum_type;
};

__device__ inline int64_t word_at(int64_t address, int64_t index) { return *(int64_t *)global_pointer(address + 8 * index); }
__device__ inline int64_t size_of_type(int64_t type) { return type < 2 ? 2 : type == 2 ? 4 : 8; }

extern "C" __global__ void sum_rows(SumRows c) {
  RowSum sum = *(RowSum *)global_pointer(c.row_sum);
  int64_t index = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
  int64_t position = index / c.row_length, column = index % c.row_length;
  if (position >= sum.count) return;
  if (!column) *(int *)global_pointer(sum.positions + 4 * word_at(sum.rows, position)) = (int)position;
  void *at = global_pointer(sum.sums + index * size_of_type(c.sum_type));
  double total = position < c.kept ? load_any(at, c.sum_type) : 0;
  for (int64_t n = word_at(c.bounds, position); n < word_at(c.bounds, position + 1); n++) {
    int64_t element = word_at(c.order, n) * c.row_length + column;
    double x = load_any(global_pointer(c.values + element * size_of_type(c.value_type)), c.value_type);
    total = c.sum_type == 2 ? (float)total + (float)x : total + x;
  }
  store_any(at, c.sum_type, total);
}
