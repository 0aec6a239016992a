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

// The lines of the operand that stays packed in the L3 cache, for all threads to read.
#define SPAN 1600

typedef union {
  Block blocks[SPAN / BLOCK];
  Set sets[SPAN / B_SET];
} Shared;

// One thread's own.
typedef struct {
  union {
    Block block;
    Set sets[GROUP / B_SET];
  };
  float raw[RAW];
  float results[BLOCK / A_SET][PRODUCTS][ROWS][COLUMNS];
} Workspace;

// Where results go, and what they are added to.
typedef struct {
  const float *base;
  float *at;
  int64_t base_line, line;
} Output;

// The part of a product that comes from `terms` terms of each line, from `start` on.
typedef struct {
  const Operand *a, *b;
  Output c;
  float *totals;
  int64_t start;
  int terms;
} Part;

static Output from(Output c, int64_t row, int64_t column) {
  c.base += row * c.base_line + column;
  c.at += row * c.line + column;
  return c;
}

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

// A block of A, whose first line is `top`, times a set of B, whose first line is `left`.
static __attribute__((noinline)) void sweep(const Part *part, const Block *block, int64_t top,
                                            int rows, const Set *b_set, int64_t left,
                                            Workspace *own) {
  int sets = ROUND_UP(rows, A_SET) / A_SET, half = ROUND_UP(part->terms, 2 * LANES) / 2;
  int columns = MIN(B_SET, part->b->lines - left);
  const float *a = block->slivers, *b = b_set->slivers;
  Output c = from(part->c, top, left);
  for (int p = 0; p < PRODUCTS; p++, b += SLIVER(COLUMNS, half))
    for (int set = 0; set < sets; set++, a += SLIVER(ROWS, half)) {
      // The results' lines and B's next sliver are fetched a little at a time.
      for (int i = 0; p >= 2 && i < 2; i++) {
        const float *row = c.at + (set * A_SET + 2 * (p - 2) + i) * c.line;
        __builtin_prefetch(row, 0, 2), __builtin_prefetch(row + COLUMNS, 0, 2);
      }
      const float *next = p + 1 < PRODUCTS ? b + SLIVER(COLUMNS, half) : b_set[1].slivers;
      tile(a, b, half, own->results[set][p], next + set * 2 * half);
    }
  for (int set = 0; set < sets; set++, c = from(c, A_SET, 0)) {
    int inside = MIN(A_SET, rows - set * A_SET), bytes = columns * sizeof(float);
    const float *sizes = block->sizes + set * A_SET;
    if (inside == A_SET && columns == B_SET) {
      combine(own->results[set], sizes, b_set->sizes, c);
      continue;
    }
    float edge[A_SET][B_SET] = {0};
    for (int i = 0; i < inside; i++) memcpy(edge[i], c.base + i * c.base_line, bytes);
    combine(own->results[set], sizes, b_set->sizes, (Output){edge[0], edge[0], B_SET, B_SET});
    for (int i = 0; i < inside; i++) memcpy(c.at + i * c.line, edge[i], bytes);
  }
}

// Takes the next lines, in multiples of `unit`: fewer toward the end, so threads finish together.
static int claim(int64_t *next, int64_t lines, int most, int unit, int64_t *first) {
  int count;
#pragma omp critical
  {
    *first = *next;
    count = MIN(most, ((lines - *first) / (2 * unit * omp_get_num_threads()) + 1) * unit);
    count = MIN(count, lines - *first);
    *next += count;
  }
  return count;
}

// The fewest equal parts of at most `most`, in multiples of `unit`. Returns their size.
static int even_parts(int64_t total, int most, int unit) {
  int64_t parts = (total + most - 1) / most;
  return ROUND_UP((total + parts - 1) / parts, unit);
}

// Lines of A are packed again for each span of B, and their sums are `counted` only once.
static void pack_block(const Part *part, int64_t top, int rows, int counted, Workspace *own,
                       Block *to) {
  pack_a(part->a, top, rows, part->start, part->terms, own->raw, to);
  for (int i = 0; counted && part->totals && i < rows; i++) part->totals[top + i] += to->sums[i];
}

// All threads pack a span of B, and then each takes blocks of A through it.
static void sharing_b(const Part *part, Shared *shared, int64_t *next, Workspace *own) {
  int64_t lines = part->b->lines, top;
  for (int64_t left = 0, span = even_parts(lines, SPAN, B_SET); left < lines; left += span) {
    int width = MIN(span, lines - left), rows;
#pragma omp single nowait
    *next = 0;
#pragma omp for schedule(dynamic)
    for (int j = 0; j < width; j += GROUP)
      pack_b(part->b, left + j, MIN(GROUP, width - j), part->start, part->terms, own->raw,
             shared->sets + j / B_SET);
    while ((rows = claim(next, part->a->lines, BLOCK, 2 * A_SET, &top))) {
      pack_block(part, top, rows, left == 0, own, &own->block);
      for (int j = 0; j < width; j += B_SET)
        sweep(part, &own->block, top, rows, shared->sets + j / B_SET, left + j, own);
    }
#pragma omp barrier
  }
}

// The same with the operands' roles exchanged.
static void sharing_a(const Part *part, Shared *shared, int64_t *next, Workspace *own) {
  int64_t lines = part->a->lines, left;
  for (int64_t top = 0, span = even_parts(lines, SPAN, A_SET); top < lines; top += span) {
    int height = MIN(span, lines - top), rows = even_parts(height, BLOCK, A_SET), columns;
#pragma omp single nowait
    *next = 0;
#pragma omp for schedule(dynamic)
    for (int i = 0; i < height; i += rows)
      pack_block(part, top + i, MIN(rows, height - i), 1, own, shared->blocks + i / rows);
    while ((columns = claim(next, part->b->lines, GROUP, B_SET, &left))) {
      pack_b(part->b, left, columns, part->start, part->terms, own->raw, own->sets);
      for (int i = 0; i < height; i += rows)
        for (int j = 0; j < columns; j += B_SET)
          sweep(part, shared->blocks + i / rows, top + i, MIN(rows, height - i),
                own->sets + j / B_SET, left + j, own);
    }
#pragma omp barrier
  }
}

int64_t matmul_scratch(int64_t threads) {
  return (sizeof(Shared) + threads * sizeof(Workspace)) / sizeof(float);
}

// c[i][j] = base[i][j] + the inner product of A's line i and B's line j, which are `length` long.
// `c` is contiguous and may be `base`. Unless it is null, totals[i] gains the sum of A's line i.
void matmul(const Operand *a, const Operand *b, int64_t length, const float *base,
            int64_t base_line, float *c, float *totals, Shared *scratch, int64_t threads) {
  int64_t next;
#pragma omp parallel num_threads(threads)
  {
    Workspace *own = (Workspace *)(scratch + 1) + omp_get_thread_num();
    Part part = {a, b, {base, c, base_line, b->lines}, totals};
    for (int most = even_parts(length, DEPTH, 2 * LANES); part.start < length; part.start += most) {
      part.terms = MIN(most, length - part.start);
      // What is shared goes out to the L3 cache and back, so that had better be the smaller.
      (a->lines < b->lines ? sharing_a : sharing_b)(&part, scratch, &next, own);
      part.c.base = c, part.c.base_line = b->lines;
    }
  }
}
