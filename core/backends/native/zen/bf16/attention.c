// Softmax attention on bfloat16 and its backward pass, one head at a time in a core's L2 cache.
//
// Scores and the softmax are in float32. The backward pass computes them again.
#include <omp.h>

#include "../softmax.h"
#include "product.h"

// [images][tokens][heads][size]. Strides are in values.
typedef struct {
  char *at;
  int64_t image, token;
} Tokens;

static Matrix head_of(const Tokens *x, int64_t tokens, int64_t task, const Shape *s) {
  char *at = x->at + 2 * (task / s->heads * x->image + task % s->heads * s->size);
  return (Matrix){at, tokens, x->token, 1, IDENTITY, 2};
}

static Matrix transposed(Matrix m, int64_t length) {
  return (Matrix){m.at, length, 1, m.line, IDENTITY, m.bytes};
}

// out = A B'.
static void multiply(Matrix a, Matrix b, int64_t length, Matrix out, float *scratch) {
  int64_t size = PANEL_SIZE(length), across = PANELS(b.lines);
  float *packed_a = scratch + across * size;
  pack(&b, 0, across, length, scratch);
  for (int64_t i = 0; i < PANELS(a.lines); i++) {
    pack(&a, i, i + 1, length, packed_a);
    for (int64_t j = 0; j < across; j++)
      multiply_panels(packed_a, scratch + j * size, length, 0, &out, i * PANEL, j * PANEL, b.lines);
  }
}

// An odd number of cache lines, so that a column does not fall in a few cache sets.
static int64_t padded(const Shape *s) { return ROUND_UP(s->keys, 16) | 16; }

// For each thread: the weights, their gradient, and the packed operands of one product.
int64_t attention_scratch(const Shape *s, int64_t threads) {
  int64_t longer = s->queries > s->keys ? s->queries : s->keys;
  int64_t operands = (ROUND_UP(longer, PANEL) + PANEL) * (ROUND_UP(s->size, PANEL) + PANEL);
  return threads * (2 * s->queries * padded(s) + operands);
}

static Matrix scores_at(float *at, const Shape *s) {
  return (Matrix){(char *)at, s->queries, padded(s), 1, IDENTITY, 4};
}

static Matrix weigh(const Shape *s, Matrix q, Matrix k, float *weights, float *scratch) {
  multiply(q, k, s->size, scores_at(weights, s), scratch);
  for (int64_t i = 0; i < s->queries; i += TILE)
    softmax(weights + i * padded(s), MIN(TILE, s->queries - i), s->keys, padded(s),
            1 / sqrtf(s->size));
  return scores_at(weights, s);
}

void attention(const Shape *s, const Tokens qkv[3], const Tokens *out, float *scratch,
               int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 2)
  for (int64_t task = 0; task < s->images * s->heads; task++) {
    float *own = scratch + attention_scratch(s, omp_get_thread_num());
    float *rest = own + s->queries * padded(s);
    Matrix q = head_of(qkv, s->queries, task, s), k = head_of(qkv + 1, s->keys, task, s);
    Matrix v = transposed(head_of(qkv + 2, s->keys, task, s), s->size);
    multiply(weigh(s, q, k, own, rest), v, s->keys, head_of(out, s->queries, task, s), rest);
  }
}

void attention_backward(const Shape *s, const Tokens qkv[3], const Tokens *d_out,
                        const Tokens d_qkv[3], float *scratch, int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 2)
  for (int64_t task = 0; task < s->images * s->heads; task++) {
    int64_t queries = s->queries, keys = s->keys, size = s->size, line = padded(s);
    float *own = scratch + attention_scratch(s, omp_get_thread_num());
    float *gradient = own + queries * line, *rest = gradient + queries * line;
    Matrix q = head_of(qkv, queries, task, s), k = head_of(qkv + 1, keys, task, s);
    Matrix d = head_of(d_out, queries, task, s), d_scores = scores_at(gradient, s);
    Matrix weights = weigh(s, q, k, own, rest);
    multiply(transposed(weights, keys), transposed(d, size), queries,
             head_of(d_qkv + 2, keys, task, s), rest);
    multiply(d, head_of(qkv + 2, keys, task, s), size, d_scores, rest);
    for (int64_t i = 0; i < queries; i++)  // The softmax works on whole vectors.
      for (int64_t j = keys; j % LANES; j++) gradient[i * line + j] = 0;
    softmax_backward(own, gradient, queries, keys, line, 1 / sqrtf(size));
    multiply(transposed(d_scores, keys), transposed(q, size), queries,
             head_of(d_qkv + 1, keys, task, s), rest);
    multiply(d_scores, transposed(k, size), keys, head_of(d_qkv, queries, task, s), rest);
  }
}
