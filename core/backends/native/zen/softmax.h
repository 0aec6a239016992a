// What attention shares in both precisions.
#pragma once

#include <math.h>

#include "vector.h"

#define CHUNK 72  // The most rows of one call to `softmax`.

typedef struct {
  int64_t images, heads, queries, keys, size;
} Shape;

// The softmax of each row times `scale`, in place. A phase at a time, so that rows overlap.
static void softmax(float *scores, int rows, int keys, int64_t line, float scale) {
  vec tops[CHUNK], sums[CHUNK];
  for (int i = 0; i < rows; i++)
    for (int j = keys; j % LANES; j++) scores[i * line + j] = -INFINITY;
  for (int i = 0; i < rows; i++) {
    vec top = splat(-INFINITY);
    for (int j = 0; j < keys; j += LANES) top = _mm256_max_ps(top, AT(scores + i * line + j));
    tops[i] = lane_max(top);
  }
  for (int i = 0; i < rows; i++) {
    vec sum = {0};
    for (float *x = scores + i * line, *end = x + keys; x < end; x += LANES)
      sum += AT(x) = exponential((AT(x) - tops[i]) * scale);
    sums[i] = 1 / lane_sum(sum);
  }
  for (int i = 0; i < rows; i++)
    for (int j = 0; j < keys; j += LANES) AT(scores + i * line + j) *= sums[i];
}

// Turns the gradient of the softmax's result into that of its scores, in place.
static void softmax_backward(const float *weights, float *gradient, int rows, int keys,
                             int64_t line, float scale) {
  for (int i = 0; i < rows; i++, weights += line, gradient += line) {
    vec mean = {0};
    for (int j = 0; j < keys; j += LANES) mean += AT(weights + j) * AT(gradient + j);
    mean = lane_sum(mean);
    for (int j = 0; j < keys; j += LANES)
      AT(gradient + j) = (AT(gradient + j) - mean) * scale * AT(weights + j);
  }
}
