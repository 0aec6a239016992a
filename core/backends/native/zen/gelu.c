// GELU's backward pass. Its forward pass happens as an operand is packed.
#include <string.h>

#include "vector.h"

static inline vec derivative(vec x, enum Activation form) {
  vec slope, open = gate(x, form, &slope);
  return open + x * slope;
}

// Multiplies `gradient`, in place, by GELU's derivative at `x`.
void gelu_backward(float *gradient, const float *x, int64_t count, int64_t form,
                   int64_t threads) {
  int64_t whole = count / LANES * LANES;
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < whole; i += LANES) AT(gradient + i) *= derivative(AT(x + i), form);
  vec rest = {0};
  memcpy(&rest, x + whole, (count - whole) * sizeof(float));
  rest = derivative(rest, form);
  for (int64_t i = whole; i < count; i++) gradient[i] *= rest[i - whole];
}
