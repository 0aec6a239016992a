// Matrix products in bfloat16, summed in float32, with AVX-512's dot product of pairs.
//
// Both operands are first packed into panels of PANEL lines. A row of a panel holds two
// neighbouring values of each line, which is what the instruction multiplies.
#pragma once

#include "../vector.h"

#define PANEL 32
#define TILE 8  // A tile of results in registers is TILE lines of one panel by all of another.
#define AHEAD 8
#define PANELS(lines) (((lines) + PANEL - 1) / PANEL)
#define PAIRS(length) (((length) + 1) / 2)
#define PANEL_SIZE(length) (ROUND_UP(PAIRS(length), 16) * PANEL)

// Strides are in values, and one of them is 1. A value has 2 bytes or 4.
typedef struct {
  char *at;
  int64_t lines, line, step, activation, bytes;
} Matrix;

typedef union {
  __m512 halves[2];
  vec quarters[4];
} Floats;

static inline __mmask32 first(int64_t count) {
  return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1;
}

static inline __m512 widened(__m256i x) {
  return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16);
}

static inline __m512i narrowed(Floats x) {
  return (__m512i)_mm512_cvtne2ps_pbh(x.halves[1], x.halves[0]);
}

static inline Floats floats_at(const char *at, int64_t bytes, __mmask32 mask) {
  if (bytes == 4)
    return (Floats){{_mm512_maskz_loadu_ps(mask, at), _mm512_maskz_loadu_ps(mask >> 16, at + 64)}};
  return (Floats){{widened(_mm256_maskz_loadu_epi16(mask, at)),
                   widened(_mm256_maskz_loadu_epi16(mask >> 16, at + 32))}};
}

// 32 neighbouring values, after the matrix's activation. Those outside the mask are zero.
static inline __m512i values(const Matrix *m, int64_t offset, __mmask32 mask) {
  const char *at = m->at + offset * m->bytes;
  if (m->bytes == 2 && !m->activation) return _mm512_maskz_loadu_epi16(mask, at);
  Floats x = floats_at(at, m->bytes, mask);
  vec slope;
  if (m->activation)
    UNROLL for (int i = 0; i < 4; i++) x.quarters[i] *= gate(x.quarters[i], m->activation, &slope);
  return narrowed(x);
}

static inline void fetch(const Matrix *m, int64_t offset) {
  __builtin_prefetch(m->at + offset * m->bytes);
  __builtin_prefetch(m->at + (offset + 31) * m->bytes);
}

// Where each line's values are neighbours, pairs are transposed as if they were floats.
static void pack_along(const Matrix *m, int64_t panel, int64_t length, float *to) {
  __m512i block[PANEL];
  for (int64_t k = 0; k < length; k += 32, to += 16 * PANEL) {
    for (int64_t i = 0, line = panel * PANEL; i < PANEL; i++, line++) {
      fetch(m, line * m->line + k + 64);
      block[i] = values(m, line * m->line + k, line < m->lines ? first(length - k) : 0);
    }
    for (int i = 0; i < PANEL; i += LANES)
      for (int j = 0; j < 16; j += 4)
        transpose_8x4((float *)(block + i) + j, 16, to + j * PANEL + i, PANEL);
  }
}

// Where the lines lie side by side, two steps are interleaved. Neighbouring panels share pages.
static void pack_across(const Matrix *m, int64_t begin, int64_t end, int64_t length, float *to) {
  const __m512i low = _mm512_set_epi16(47, 15, 46, 14, 45, 13, 44, 12, 43, 11, 42, 10, 41, 9, 40, 8,
                                       39, 7, 38, 6, 37, 5, 36, 4, 35, 3, 34, 2, 33, 1, 32, 0);
  const __m512i high = _mm512_add_epi16(low, _mm512_set1_epi16(16));
  for (int64_t k = 0; k < length; k += 2)
    for (int64_t panel = begin; panel < end; panel++) {
      __mmask32 mask = first(m->lines - panel * PANEL);
      int64_t offset = k * m->step + panel * PANEL;
      fetch(m, offset + AHEAD * m->step), fetch(m, offset + (AHEAD + 1) * m->step);
      __m512i a = values(m, offset, mask), b = values(m, offset + m->step, k + 1 < length ? mask : 0);
      float *row = to + (panel - begin) * PANEL_SIZE(length) + k / 2 * PANEL;
      _mm512_storeu_si512(row, _mm512_permutex2var_epi16(a, low, b));
      _mm512_storeu_si512(row + 16, _mm512_permutex2var_epi16(a, high, b));
    }
}

static void pack(const Matrix *m, int64_t begin, int64_t end, int64_t length, float *to) {
  if (m->step != 1) return pack_across(m, begin, end, length, to);
  for (int64_t panel = begin; panel < end; panel++)
    pack_along(m, panel, length, to + (panel - begin) * PANEL_SIZE(length));
}

// One panel of results, from `row` and `column` on. `out` has `columns` neighbours in a line.
static void multiply_panels(const float *a, const float *b, int64_t length, const float *bias,
                            const Matrix *out, int64_t row, int64_t column, int64_t columns) {
  __mmask32 mask = first(columns - column);
  Floats start = floats_at((const char *)(bias ? bias + column : a), 4, bias ? mask : 0);
  for (int i = 0; i < PANEL && row + i < out->lines; i += TILE) {
    char *to = out->at + ((row + i) * out->line + column) * out->bytes;
    __m512 sums[TILE][2];
    UNROLL for (int r = 0; r < TILE; r++) {
      sums[r][0] = start.halves[0], sums[r][1] = start.halves[1];
      __builtin_prefetch(to + r * out->line * out->bytes, 1);
      __builtin_prefetch(to + (r * out->line + 31) * out->bytes, 1);
    }
    for (const float *x = a + i, *y = b, *end = b + PAIRS(length) * PANEL; y < end;
         x += PANEL, y += PANEL) {
      __builtin_prefetch(x + 2 * AHEAD * PANEL);
      __m512bh left = (__m512bh)_mm512_loadu_ps(y), right = (__m512bh)_mm512_loadu_ps(y + 16);
      UNROLL for (int r = 0; r < TILE; r++) {
        __m512bh pair = (__m512bh)_mm512_set1_ps(x[r]);
        sums[r][0] = _mm512_dpbf16_ps(sums[r][0], pair, left);
        sums[r][1] = _mm512_dpbf16_ps(sums[r][1], pair, right);
      }
    }
    UNROLL for (int r = 0; r < TILE; r++, to += out->line * out->bytes) {
      __mmask32 own = row + i + r < out->lines ? mask : 0;
      if (out->bytes == 2)
        _mm512_mask_storeu_epi16(to, own, narrowed((Floats){{sums[r][0], sums[r][1]}}));
      else
        _mm512_mask_storeu_ps(to, own, sums[r][0]), _mm512_mask_storeu_ps(to + 64, own >> 16, sums[r][1]);
    }
  }
}
