// Softmax attention and its backward pass, one head at a time in a core's L2 cache.
//
// The backward pass computes the softmax again, so nothing is kept between the two.
// A head's size must be a multiple of COLUMNS.
#include <omp.h>
#include <string.h>

#include "softmax.h"

#define ROWS 6  // A tile of results in registers is ROWS by COLUMNS.
#define COLUMNS 16

// [images][tokens][heads][size]. Strides are in floats.
typedef struct {
  float *at;
  int64_t image, token;
} Tokens;

static Tokens head_of(Tokens x, int64_t task, const Shape *s) {
  x.at += task / s->heads * x.image + task % s->heads * s->size;
  return x;
}

// Tokens are too far apart for the processor to fetch ahead by itself.
static void copy(const float *from, int64_t from_line, float *to, int64_t to_line, int rows,
                 int size) {
  for (int i = 0; i < rows; i++)
    for (int j = 0; j < size; j += LANES) {
      __builtin_prefetch(from + (i + 8) * from_line + j);
      __builtin_prefetch(to + (i + 8) * to_line + j);
      AT(to + i * to_line + j) = AT(from + i * from_line + j);
    }
}

// Copies tokens to contiguous lines, and pads them with zeros to a multiple of `unit`.
static void load(Tokens x, int first, int count, int unit, int size, float *to) {
  copy(x.at + first * x.token, x.token, to, size, count, size);
  memset(to + count * size, 0, (ROUND_UP(count, unit) - count) * size * sizeof(float));
}

static void store(const float *from, int size, Tokens x, int first, int count) {
  copy(from, size, x.at + first * x.token, x.token, count, size);
}

static void transpose(const float *from, int rows, int size, float *to, int64_t line) {
  for (int i = 0; i < rows; i += LANES)
    for (int j = 0; j < size; j += 4)
      transpose_8x4(from + i * size + j, size, to + j * line + i, line);
}

// c = A B, or c += A B, in whole tiles: the buffers have room for the rows that this rounds up.
static inline __attribute__((always_inline)) void product(int rows, int columns, int depth,
                                                          const float *a, int64_t a_line,
                                                          int64_t a_step, const float *b,
                                                          int64_t b_line, float *c,
                                                          int64_t c_line, int adding) {
  for (int i = 0; i < rows; i += ROWS)
    for (int j = 0; j < columns; j += COLUMNS) {
      vec sums[ROWS][2] = {0};
      const float *x = a + i * a_line, *y = b + j;
      for (int k = 0; k < depth; k++, x += a_step, y += b_line)
        UNROLL for (int r = 0; r < ROWS; r++) {
          sums[r][0] += x[r * a_line] * AT(y);
          sums[r][1] += x[r * a_line] * AT(y + LANES);
        }
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int h = 0; h < 2; h++) {
          float *to = c + (i + r) * c_line + j + h * LANES;
          if (adding) sums[r][h] += AT(to);
          AT(to) = sums[r][h];
        }
    }
}

static __attribute__((noinline)) void multiply(int rows, int columns, int depth, const float *a,
                                               int64_t a_line, const float *b, int64_t b_line,
                                               float *c, int64_t c_line) {
  product(rows, columns, depth, a, a_line, 1, b, b_line, c, c_line, 0);
}

// c += A's transpose times B, where B and c have lines of `size`.
static __attribute__((noinline)) void add_transposed(int rows, int size, int depth,
                                                     const float *a, int64_t a_line,
                                                     const float *b, float *c) {
  product(rows, size, depth, a, 1, a_line, b, size, c, size, 1);
}

// One thread's buffers. `line` is the padded number of keys, and the stride of what they index.
typedef struct {
  int64_t line;
  float *k, *v, *k_t, *v_t, *d_k, *d_v, *q, *d_out, *result, *weights, *d_weights;
} Buffers;

// An odd number of cache lines, so that a column does not fall in a few cache sets.
static int64_t padded(const Shape *s) { return ROUND_UP(s->keys + ROWS, COLUMNS) | COLUMNS; }

int64_t attention_scratch(const Shape *s, int64_t threads) {
  return threads * ((6 * s->size + 2 * CHUNK) * padded(s) + 3 * CHUNK * s->size);
}

// Lays out this thread's buffers, and loads a head's keys and values.
static Buffers start_head(const Shape *s, const Tokens qkv[3], int64_t task, float *scratch) {
  Buffers b = {padded(s)};
  int64_t head = b.line * s->size, chunk = CHUNK * s->size;
  b.k = scratch + attention_scratch(s, omp_get_thread_num());
  b.v = b.k + head, b.k_t = b.v + head, b.v_t = b.k_t + head;
  b.d_k = b.v_t + head, b.d_v = b.d_k + head;
  b.q = b.d_v + head, b.d_out = b.q + chunk, b.result = b.d_out + chunk;
  b.weights = b.result + chunk, b.d_weights = b.weights + CHUNK * b.line;
  load(head_of(qkv[1], task, s), 0, s->keys, COLUMNS, s->size, b.k);
  load(head_of(qkv[2], task, s), 0, s->keys, COLUMNS, s->size, b.v);
  transpose(b.k, ROUND_UP(s->keys, COLUMNS), s->size, b.k_t, b.line);
  return b;
}

// Loads a chunk of queries, and computes its weights. Returns its length.
static int weigh(const Shape *s, Tokens q, int first, const Buffers *b) {
  int rows = MIN(CHUNK, s->queries - first);
  load(q, first, rows, ROWS, s->size, b->q);
  multiply(rows, s->keys, s->size, b->q, s->size, b->k_t, b->line, b->weights, b->line);
  softmax(b->weights, rows, s->keys, b->line, 1 / sqrtf(s->size));
  return rows;
}

void attention(const Shape *s, const Tokens qkv[3], const Tokens *out, float *scratch,
               int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 4)
  for (int64_t task = 0; task < s->images * s->heads; task++) {
    Buffers b = start_head(s, qkv, task, scratch);
    for (int first = 0, size = s->size; first < s->queries; first += CHUNK) {
      int rows = weigh(s, head_of(qkv[0], task, s), first, &b);
      multiply(rows, size, s->keys, b.weights, b.line, b.v, size, b.result, size);
      store(b.result, size, head_of(*out, task, s), first, rows);
    }
  }
}

void attention_backward(const Shape *s, const Tokens qkv[3], const Tokens *d_out,
                        const Tokens d_qkv[3], float *scratch, int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 4)
  for (int64_t task = 0; task < s->images * s->heads; task++) {
    Buffers b = start_head(s, qkv, task, scratch);
    int size = s->size, keys = s->keys;
    transpose(b.v, ROUND_UP(keys, COLUMNS), size, b.v_t, b.line);
    memset(b.d_k, 0, b.line * size * sizeof(float));
    memset(b.d_v, 0, b.line * size * sizeof(float));
    for (int first = 0; first < s->queries; first += CHUNK) {
      int rows = weigh(s, head_of(qkv[0], task, s), first, &b);
      load(head_of(*d_out, task, s), first, rows, ROWS, size, b.d_out);
      add_transposed(keys, size, rows, b.weights, b.line, b.d_out, b.d_v);
      multiply(rows, keys, size, b.d_out, size, b.v_t, b.line, b.d_weights, b.line);
      softmax_backward(b.weights, b.d_weights, rows, keys, b.line, 1 / sqrtf(size));
      add_transposed(keys, size, rows, b.d_weights, b.line, b.q, b.d_k);
      multiply(rows, size, keys, b.d_weights, b.line, b.k, size, b.result, size);
      store(b.result, size, head_of(d_qkv[0], task, s), first, rows);
    }
    store(b.d_k, size, head_of(d_qkv[1], task, s), 0, keys);
    store(b.d_v, size, head_of(d_qkv[2], task, s), 0, keys);
  }
}
