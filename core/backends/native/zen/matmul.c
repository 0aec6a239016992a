// A float32 matrix product with two thirds of the usual multiply-adds.
//
// One level of Strassen's rule (1969) makes a block from seven half-size products, not eight.
// Its sums are formed as operands are packed, and undone as results leave the cache.
//
// Within those products, Winograd's inner product (1968),
//
//     a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1,
//
// trades a multiplication for two additions, as the last two terms each belong to one operand and
// are summed once for each line. Zen 3 has two vector adders beside its two multiply-add pipes,
// which a usual kernel leaves idle. Half of the pairs go this way, so three do the work of four.
//
// Both rules add lines that have nothing to do with each other, which is accurate only if they are
// alike in size. So packing scales every line to the same size, and results are scaled back.
//
// Each result is summed by one thread in a fixed order, so the threads' number does not change it.
#include <omp.h>
#include <string.h>

#include "packing.h"

// Where results go, and what they are added to.
typedef struct {
  const float *base;
  float *at;
  int64_t base_line, line;
} Output;

// The inner loop needs all sixteen registers, and the compiler's own version spills some.
// For two terms, B's `u` vectors are taken by Winograd's rule and its `v` vectors plainly.
// The order of a row's instructions is worth a tenth of the speed.
#define LOAD(k, left, right)                    \
  "vmovups " #k "*64-128(%[b]), %[" #left "]\n" \
  "vmovups " #k "*64-96(%[b]), %[" #right "]\n"
#define ROW(k, i, paired, plain)                     \
  "vbroadcastss " #k "*4+" #i "*32-64(%[a]), %[x]\n" \
  "vbroadcastss " #k "*4+" #i "*32-60(%[a]), %[y]\n" \
  "vfmadd231ps %[x], %[v0], %[" #plain #i "]\n"      \
  "vfmadd231ps %[y], %[v1], %[" #plain #i "]\n"      \
  "vaddps %[u1], %[x], %[x]\n"                       \
  "vaddps %[u0], %[y], %[y]\n"                       \
  "vfmadd231ps %[x], %[y], %[" #paired #i "]\n"
#define PAIR(k, p, q) \
  ROW(k, 0, p, q) ROW(k, 1, p, q) ROW(k, 2, p, q) ROW(k, 3, p, q) ROW(k, 4, p, q)
#define FOUR(k)                                       \
  LOAD(k, u0, v0) LOAD((k + 1), u1, v1) PAIR(k, l, r) \
  LOAD((k + 2), v0, u0) LOAD((k + 3), v1, u1) PAIR((k + 2), r, l)
#define SUMS(i) [l##i] "+x"(sums[i][0]), [r##i] "+x"(sums[i][1])

// The product of two slivers. It also fetches a cache line from `ahead` for each LANES terms.
static inline void tile(const float *a, const float *b, int terms, float result[ROWS][COLUMNS],
                        const float *ahead) {
  vec sums[ROWS][2], u0, u1, v0, v1, x, y;
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < 2; j++) sums[i][j] = a[2 * i + j] + AT(b + j * LANES);
  a += HEAD + 16, b += HEAD + 32;  // The instructions' offsets undo this, and so fit a byte.
  const float *end = b + terms * COLUMNS;
  do {
    __builtin_prefetch(ahead, 0, 2);
    ahead += 16;
    __asm__(FOUR(0) FOUR(4)
            : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), [u0] "=x"(u0), [u1] "=x"(u1),
              [v0] "=x"(v0), [v1] "=x"(v1), [x] "=x"(x), [y] "=x"(y)
            : [a] "r"(a), [b] "r"(b)
            : "memory");
    a += LANES * ROWS;
  } while ((b += LANES * COLUMNS) < end);
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < 2; j++) AT(&result[i][j * LANES]) = sums[i][j];
}

// Undoes Strassen's sums and the scaling for A_SET by B_SET results, and adds the base.
static inline void combine(float results[PRODUCTS][ROWS][COLUMNS], const float *a_sizes,
                           const float *b_sizes, Output c) {
  for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < COLUMNS; j += LANES) {
      vec m[PRODUCTS];
      UNROLL for (int p = 0; p < PRODUCTS; p++) m[p] = AT(&results[p][i][j]);
      vec quarters[] = {m[0] + m[3] - m[4] + m[6], m[2] + m[4], m[1] + m[3],
                        m[0] - m[1] + m[2] + m[5]};
      UNROLL for (int q = 0; q < 4; q++) {
        int row = q / 2 * ROWS + i, column = q % 2 * COLUMNS + j;
        AT(c.at + row * c.line + column) = AT(c.base + row * c.base_line + column) +
                                           quarters[q] * a_sizes[row] * AT(b_sizes + column);
      }
    }
}

// A packed block of A times one set of B.
static __attribute__((noinline)) void sweep(Workspace *own, int rows, const float *b,
                                            const float *b_sizes, int columns, int half,
                                            Output c) {
  int sets = ROUND_UP(rows, A_SET) / A_SET;
  const float *a = own->slivers;
  for (int p = 0; p < PRODUCTS; p++, b += SLIVER(COLUMNS, half))
    for (int set = 0; set < sets; set++, a += SLIVER(ROWS, half)) {
      // The results' lines and B's next sliver are fetched a little at a time.
      for (int i = 0; p >= 2 && i < 2; i++) {
        const float *row = c.at + (set * A_SET + 2 * (p - 2) + i) * c.line;
        __builtin_prefetch(row, 0, 2), __builtin_prefetch(row + COLUMNS, 0, 2);
      }
      tile(a, b, half, own->results[set][p], b + SLIVER(COLUMNS, half) + set * 2 * half);
    }
  for (int top = 0; top < rows; top += A_SET) {
    int inside = MIN(A_SET, rows - top), bytes = columns * sizeof(float);
    Output part = {c.base + top * c.base_line, c.at + top * c.line, c.base_line, c.line};
    if (inside == A_SET && columns == B_SET) {
      combine(own->results[top / A_SET], own->sizes + top, b_sizes, part);
      continue;
    }
    float edge[A_SET][B_SET] = {0};
    for (int i = 0; i < inside; i++) memcpy(edge[i], part.base + i * c.base_line, bytes);
    combine(own->results[top / A_SET], own->sizes + top, b_sizes,
            (Output){edge[0], edge[0], B_SET, B_SET});
    for (int i = 0; i < inside; i++) memcpy(part.at + i * c.line, edge[i], bytes);
  }
}

// Takes the next block of rows. Blocks shrink toward the end, so that threads finish together.
static int claim(int64_t *next, int64_t rows, int threads, int64_t *top) {
  int count;
#pragma omp critical
  {
    *top = *next;
    count = MIN(BLOCK, ((rows - *top) / (2 * A_SET * threads) + 2) * A_SET);
    count = MIN(count, rows - *top);
    *next += count;
  }
  return count;
}

// The fewest equal parts of at most `most`, in multiples of `unit`. Returns their size.
static int even_parts(int64_t total, int most, int unit) {
  int64_t parts = (total + most - 1) / most;
  return ROUND_UP((total + parts - 1) / parts, unit);
}

int64_t matmul_scratch(int64_t threads) {
  return (sizeof(Packed) + threads * sizeof(Workspace)) / sizeof(float);
}

// c[i][j] = base[i][j] + the inner product of A's line i and B's line j, which are `length` long.
// `c` is contiguous and may be `base`. Unless it is null, totals[i] gains the sum of A's line i.
void matmul(const Operand *a, const Operand *b, int64_t length, const float *base,
            int64_t base_line, float *c, float *totals, Packed *packed, int64_t threads) {
  int64_t line = b->lines, next;
  int stride = even_parts(length, DEPTH, 2 * LANES);
  int span = even_parts(line, MIN(2 * SPAN, SPAN * DEPTH / stride / B_SET * B_SET), B_SET);
#pragma omp parallel num_threads(threads)
  for (int64_t left = 0; left < line; left += span)
    for (int64_t start = 0; start < length; start += stride) {
      Workspace *own = (Workspace *)(packed + 1) + omp_get_thread_num();
      int terms = MIN(stride, length - start), half = ROUND_UP(terms, 2 * LANES) / 2;
      int width = MIN(span, line - left), rows;
#pragma omp single nowait
      next = 0;
#pragma omp for schedule(dynamic)
      for (int first = 0; first < width; first += GROUP)
        pack_b(b, left, first, MIN(GROUP, width - first), start, terms, own->raw, packed);
      for (int64_t top; (rows = claim(&next, a->lines, threads, &top));) {
        pack_a(a, top, rows, start, terms, own);
        for (int i = 0; totals && !left && i < rows; i++) totals[top + i] += own->sums[i];
        for (int j = 0; j < width; j += B_SET) {
          Output to = {base + top * base_line + left + j, c + top * line + left + j, base_line,
                       line};
          if (start) to.base = to.at, to.base_line = line;
          sweep(own, rows, packed->slivers + j / B_SET * PRODUCTS * SLIVER(COLUMNS, half),
                packed->sizes + j, MIN(B_SET, width - j), half, to);
        }
      }
#pragma omp barrier
    }
}
