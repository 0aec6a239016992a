// Packing the operands of matmul.c: GELU, scaling, Strassen's sums and Winograd's corrections.
#pragma once

#include <float.h>
#include <string.h>

#include "vector.h"

#define ROWS 5  // A tile of results in registers is ROWS by COLUMNS.
#define COLUMNS 16
#define PRODUCTS 7
#define DEPTH 768  // Terms of an inner product in one sweep.
#define BLOCK 160  // Lines of A that a thread packs at once.
#define GROUP 128  // Lines of B that a thread packs at once.

// A set is the lines that one use of Strassen's rule takes: two tiles' rows, or their columns.
#define A_SET (2 * ROWS)
#define B_SET (2 * COLUMNS)
// A sliver is one packed factor. Its head has each line's sums of -x0 x1 and of -x2 x3 over every
// four terms. A's is [ROWS][2], then values as [terms / LANES][ROWS][LANES]. B's is [COLUMNS],
// the first sum for its left half and the second for its right, then values as [terms][COLUMNS].
#define HEAD 16
#define SLIVER(width, terms) (HEAD + (width) * (terms))
// Strides are an odd number of cache lines, so that a column does not fall in a few cache sets.
#define STRIDE(count) (ROUND_UP(count, 16) | 16)

// Lines of equal length, whose inner products we take. Strides are in floats.
typedef struct {
  const float *at;
  int64_t lines, line, step, activation;
} Operand;

// One factor of one of Strassen's products: a quarter, plus `sign` times another.
// A quarter's tens are its half of the set's lines, and its units its half of the terms.
typedef struct {
  int first, sign, second;
} Factor;

static const Factor FACTORS_OF_A[PRODUCTS] = {{0, 1, 11}, {10, 1, 11}, {0, 0, 0},  {11, 0, 11},
                                              {0, 1, 1},  {10, -1, 0}, {1, -1, 11}};
static const Factor FACTORS_OF_B[PRODUCTS] = {{0, 1, 11},  {0, 0, 0},  {10, -1, 11}, {1, -1, 0},
                                              {11, 0, 11}, {0, 1, 10}, {1, 1, 11}};

// Packed lines of A.
typedef struct {
  float slivers[BLOCK / A_SET * PRODUCTS * SLIVER(ROWS, DEPTH / 2)];  // [product][set]
  float sizes[BLOCK], sums[BLOCK];
} Block;

// Packed lines of B.
typedef struct {
  float slivers[PRODUCTS * SLIVER(COLUMNS, DEPTH / 2)];
  float sizes[B_SET];
} Set;

// Room to gather lines in.
#define RAW (STRIDE(DEPTH) * STRIDE(BLOCK > GROUP ? BLOCK : GROUP))

// Copies a matrix of any strides to [height][width] with lines of `stride`, and pads it with zeros.
static void gather(const float *from, int rows, int columns, int64_t down, int64_t across,
                   float *to, int height, int width, int stride) {
  int whole_rows = 0, whole_columns = columns / LANES * LANES;
  if (across == 1) {
    whole_rows = rows;
    for (int i = 0, ahead = 1024 / width + 1; i < rows; i++)
      for (int j = 0; j < whole_columns; j += LANES) {
        __builtin_prefetch(from + (i + ahead) * down + j);
        AT(to + i * stride + j) = AT(from + i * down + j);
      }
  } else if (down == 1) {
    whole_rows = rows / 4 * 4;
    for (int j = 0; j < whole_columns; j += LANES)
      for (int i = 0; i < whole_rows; i += 4) {
        UNROLL for (int k = 0; k < 2; k++)  // The next eight columns, two at a time.
          __builtin_prefetch(from + (j + LANES + i % 16 / 2 + k) * across + i / 16 * 16, 0, 2);
        transpose_8x4(from + j * across + i, across, to + i * stride + j, stride);
      }
  }
  for (int i = whole_columns < width ? 0 : whole_rows; i < height; i++) {
    int j = i < whole_rows ? whole_columns : 0;
    for (; i < rows && j < columns; j++) to[i * stride + j] = from[i * down + j * across];
    memset(to + i * stride + j, 0, (width - j) * sizeof(float));
  }
}

static void activate(float *raw, int height, int width, int stride, enum Activation form) {
  vec slope;
  for (float *x = raw; x < raw + height * stride; x += stride) {
    for (int j = 0; form == GELU_ERF && j < width; j += LANES)
      AT(x + j) *= gate(AT(x + j), GELU_ERF, &slope);
    for (int j = 0; form == GELU_TANH && j < width; j += LANES)
      AT(x + j) *= gate(AT(x + j), GELU_TANH, &slope);
  }
}

// A line's size is the sum of its magnitudes. One of zeros scales to zeros, and so do its results.
#define SCALE(size) (1 / ((size) + FLT_MIN))
// Signs that both operands give their terms. Products stay the same, but those of neighbours
// within a line cancel, which would else pile up in a line of one sign and cost precision.
#define FLIPS ((vec){1, 1, 1, 1, 1, -1, 1, -1})

// Packs the set in `raw`, which is [A_SET][stride], and notes its lines' sizes and sums.
static void pack_a_set(const float *raw, int stride, int half, float *sliver, int apart,
                       float *sizes, float *sums) {
  float scales[A_SET];
  for (int i = 0; i < A_SET; i++) {
    vec size[2] = {0}, sum[2] = {0};
    for (int k = 0; k < half; k += LANES)
      UNROLL for (int j = 0; j < 2; j++) {
        size[j] += magnitude(AT(raw + i * stride + j * half + k));
        sum[j] += AT(raw + i * stride + j * half + k);
      }
    sizes[i] = lane_sum(size[0] + size[1])[0], sums[i] = lane_sum(sum[0] + sum[1])[0];
    scales[i] = SCALE(sizes[i]);
  }
  for (const Factor *f = FACTORS_OF_A; f < FACTORS_OF_A + PRODUCTS; f++, sliver += apart)
    for (int i = 0; i < ROWS; i++) {
      int one = f->first / 10 * ROWS + i, two = f->second / 10 * ROWS + i;
      const float *u = raw + one * stride + f->first % 10 * half;
      const float *v = raw + two * stride + f->second % 10 * half;
      vec u_scale = FLIPS * scales[one], v_scale = FLIPS * (f->sign * scales[two]), pairs = {0};
      _Pragma("GCC unroll 4") for (int k = 0; k < half; k += LANES) {
        vec x = AT(u + k) * u_scale + AT(v + k) * v_scale;
        AT(sliver + HEAD + k * ROWS + i * LANES) = x;
        pairs -= x * _mm256_movehdup_ps(x);
      }
      sliver[2 * i] = pairs[0] + pairs[4], sliver[2 * i + 1] = pairs[2] + pairs[6];
    }
}

// Packs the set in `raw`, which is [terms][stride], and notes its lines' sizes.
static void pack_b_set(const float *raw, int stride, int half, float *sliver, float *sizes) {
  vec size[B_SET / LANES] = {0};
  for (int k = 0; k < 2 * half; k++)
    UNROLL for (int j = 0; j < B_SET / LANES; j++)
      size[j] += magnitude(AT(raw + k * stride + j * LANES));
  memcpy(sizes, size, sizeof size);
  for (const Factor *f = FACTORS_OF_B; f < FACTORS_OF_B + PRODUCTS; f++) {
    int one = f->first / 10 * COLUMNS, two = f->second / 10 * COLUMNS;
    const float *u = raw + one + f->first % 10 * half * stride;
    const float *v = raw + two + f->second % 10 * half * stride;
    vec u_scale[2], v_scale[2], pairs[2] = {0}, x[LANES][2];
    UNROLL for (int j = 0; j < 2; j++) {
      u_scale[j] = SCALE(AT(sizes + one + j * LANES));
      v_scale[j] = SCALE(AT(sizes + two + j * LANES)) * (float)f->sign;
    }
    float *to = sliver + HEAD;
    for (int k = 0; k < half; k += LANES) {
      UNROLL for (int i = 0; i < LANES; i++, u += stride, v += stride)
        UNROLL for (int j = 0; j < 2; j++, to += LANES)
          AT(to) = x[i][j] =
              FLIPS[i] * (AT(u + j * LANES) * u_scale[j] + AT(v + j * LANES) * v_scale[j]);
      UNROLL for (int i = 0; i < LANES; i += 2)
        pairs[i / 2 % 2] -= x[i][i / 2 % 2] * x[i + 1][i / 2 % 2];
    }
    AT(sliver) = pairs[0], AT(sliver + LANES) = pairs[1];
    sliver = to;
  }
}

// Lines that are contiguous go a set at a time, which stays in the nearest cache. Those that lie
// across memory go all at once, so that each visit to a page reads much of it.
static void pack_a(const Operand *a, int64_t top, int rows, int64_t start, int terms,
                   float *room, Block *to) {
  int depth = ROUND_UP(terms, 2 * LANES), stride = STRIDE(depth), padded = ROUND_UP(rows, A_SET);
  int together = a->step == 1 ? A_SET : padded, sliver = SLIVER(ROWS, depth / 2);
  for (int i = 0; i < padded; i += A_SET) {
    float *raw = room + i % together * stride;
    if (i % together == 0)
      gather(a->at + (top + i) * a->line + start * a->step, MIN(together, rows - i), terms,
             a->line, a->step, raw, together, depth, stride);
    activate(raw, A_SET, depth, stride, a->activation);
    pack_a_set(raw, stride, depth / 2, to->slivers + i / A_SET * sliver, padded / A_SET * sliver,
               to->sizes + i, to->sums + i);
  }
}

static void pack_b(const Operand *b, int64_t left, int columns, int64_t start, int terms,
                   float *raw, Set *to) {
  int depth = ROUND_UP(terms, 2 * LANES);
  int together = b->step == 1 ? B_SET : ROUND_UP(columns, B_SET), stride = STRIDE(together);
  for (int j = 0; j < columns; j += B_SET) {
    if (j % together == 0)
      gather(b->at + (left + j) * b->line + start * b->step, terms,
             MIN(together, columns - j), b->step, b->line, raw, depth, together, stride);
    activate(raw + j % together, depth, B_SET, stride, b->activation);
    pack_b_set(raw + j % together, stride, depth / 2, to[j / B_SET].slivers,
               to[j / B_SET].sizes);
  }
}
