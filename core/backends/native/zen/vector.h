// Eight floats at a time: the types, the exponential and GELU that the kernels share.
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define LANES 8
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define ROUND_UP(a, b) (((a) + (b) - 1) / (b) * (b))
#define AT(address) (*(vec *)(address))

typedef float vec __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t bits __attribute__((vector_size(32)));

enum Activation { IDENTITY, GELU_ERF, GELU_TANH };

static inline vec splat(float x) { return _mm256_set1_ps(x); }
static inline vec magnitude(vec x) { return (vec)((bits)x & INT32_MAX); }

// Both give their answer in every lane.
#define FOLD(x, op)                                                                  \
  x = op(x, _mm256_permute2f128_ps(x, x, 1)), x = op(x, _mm256_permute_ps(x, 0x4e)), \
  op(x, _mm256_permute_ps(x, 0xb1))
static inline vec lane_sum(vec x) { return FOLD(x, _mm256_add_ps); }
static inline vec lane_max(vec x) { return FOLD(x, _mm256_max_ps); }

// Four values from each of eight lines become eight values in each of four lines.
static inline void transpose_8x4(const float *from, int64_t from_line, float *to,
                                 int64_t to_line) {
  vec x[4];
  UNROLL for (int i = 0; i < 4; i++)
    x[i] = _mm256_set_m128(_mm_loadu_ps(from + (i + 4) * from_line),
                           _mm_loadu_ps(from + i * from_line));
  vec a = _mm256_unpacklo_ps(x[0], x[1]), b = _mm256_unpacklo_ps(x[2], x[3]);
  vec c = _mm256_unpackhi_ps(x[0], x[1]), d = _mm256_unpackhi_ps(x[2], x[3]);
  AT(to) = _mm256_shuffle_ps(a, b, 0x44);
  AT(to + to_line) = _mm256_shuffle_ps(a, b, 0xee);
  AT(to + 2 * to_line) = _mm256_shuffle_ps(c, d, 0x44);
  AT(to + 3 * to_line) = _mm256_shuffle_ps(c, d, 0xee);
}

// For x <= 0: 2^n times a Taylor series in what is left. Zero below -87, and a NaN stays one.
static inline vec exponential(vec x) {
  vec n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact.
  vec series = ((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
  series = ((series * r + 0.5f) * r + 1) * r + 1;
  vec power = (vec)(((bits)_mm256_cvtps_epi32(n) + 127) << 23);
  return (vec)((bits)(series * power) & ~(x < -87.f));
}

// GELU is x times a gate. Returns the gate, and sets `slope` to the gate's derivative.
static inline vec gate(vec x, enum Activation form, vec *slope) {
  vec tail, size = magnitude(x);  // The tail is the gate at -|x|.
  if (form == GELU_ERF) {         // Abramowitz and Stegun 7.1.26, halved: within 1e-7.
    vec bell = exponential(-0.5f * x * x), t = 1 / (1 + 0.231641888f * size);
    vec series = ((0.5307027145f * t - 0.7265760135f) * t + 0.7107068705f) * t - 0.142248368f;
    tail = (series * t + 0.127414796f) * t * bell;
    *slope = 0.398942280f * bell;
  } else {  // (1 + tanh u) / 2 is the logistic function of 2u.
    vec odds = exponential(size * (-1.595769122f - 0.0713548163f * x * x));
    tail = odds / (1 + odds);
    *slope = tail * (1 - tail) * (1.595769122f + 0.2140644489f * x * x);
  }
  return _mm256_blendv_ps(1 - tail, tail, x);
}
