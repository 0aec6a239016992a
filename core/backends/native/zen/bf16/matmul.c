// A linear layer's three products. Packing rounds float32 operands and applies GELU, so neither
// a 16-bit copy of the weights nor GELU's result is ever stored.
#include "product.h"

#define CACHED_FLOATS (96 * 1024)  // Of one operand: a part of a core's L2 cache.
#define GROUP 8                    // Panels that a thread packs, or multiplies, at a time.

int64_t matmul_scratch(int64_t rows, int64_t length, int64_t threads) {
  return PANELS(rows) * PANEL_SIZE(length);
}

static void add_totals(const float *panel, int64_t length, float *to, __mmask32 mask) {
  const __m512bh ones = (__m512bh)_mm512_set1_epi16(0x3f80);
  for (int half = 0; half < PANEL; half += 16) {
    __m512 sum = _mm512_maskz_loadu_ps(mask >> half, to + half);
    for (int64_t k = 0; k < PAIRS(length); k++)
      sum = _mm512_dpbf16_ps(sum, (__m512bh)_mm512_loadu_ps(panel + k * PANEL + half), ones);
    _mm512_mask_storeu_ps(to + half, mask >> half, sum);
  }
}

// out = bias + A B'. `totals`, if given, gains the sum of each line of A.
void matmul(const Matrix *a, const Matrix *b, int64_t length, const float *bias, const Matrix *out,
            float *totals, float *scratch, int64_t threads) {
  int64_t size = PANEL_SIZE(length), down = PANELS(a->lines), across = PANELS(b->lines);
  int64_t kept = size < CACHED_FLOATS ? CACHED_FLOATS / size : 1;
  float *packed_a = scratch, *packed_b = scratch + down * size;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(dynamic) nowait
    for (int64_t i = 0; i < down; i += GROUP) {
      pack(a, i, MIN(i + GROUP, down), length, packed_a + i * size);
      for (int64_t n = i; totals && n < MIN(i + GROUP, down); n++)
        add_totals(packed_a + n * size, length, totals + n * PANEL, first(a->lines - n * PANEL));
    }
#pragma omp for schedule(dynamic)
    for (int64_t j = 0; j < across; j += GROUP)
      pack(b, j, MIN(j + GROUP, across), length, packed_b + j * size);
#pragma omp for collapse(2) schedule(guided)
    for (int64_t block = 0; block < across; block += kept)
      for (int64_t i = 0; i < down; i++)
        for (int64_t j = block; j < MIN(block + kept, across); j++)
          multiply_panels(packed_a + i * size, packed_b + j * size, length, bias, out, i * PANEL,
                          j * PANEL, b->lines);
  }
}

// Multiplies `gradient`, in place, by GELU's derivative at `x`.
void gelu_backward(char *gradient, const char *x, int64_t count, int64_t form, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < count; i += 32) {
    __mmask32 mask = first(count - i);
    Floats at = floats_at(x + 2 * i, 2, mask), d = floats_at(gradient + 2 * i, 2, mask);
    UNROLL for (int q = 0; q < 4; q++) {
      vec slope, open = gate(at.quarters[q], form, &slope);
      d.quarters[q] *= open + at.quarters[q] * slope;
    }
    _mm512_mask_storeu_epi16(gradient + 2 * i, mask, narrowed(d));
  }
}
