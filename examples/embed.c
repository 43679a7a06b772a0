// Uses tide from C: cc embed.c $(pkg-config --cflags --libs tide) -o embed
#include <stdio.h>
#include <string.h>
#include <tide.h>

static tide_tensor matrix(int64_t rows, int64_t columns, const float *values) {
  tide_tensor host = tide_empty(TIDE_CPU, TIDE_F32, TIDE_SHAPE(rows, columns));
  memcpy(host.data, values, (size_t)(rows * columns) * sizeof *values);
  return TIDE_APPLY("clone", {"x", &host}, {"device", .text = tide_device_names[tide_default_device()]});
}

// Every tensor made here is released when tide_protect returns.
static void classify(void *probabilities) {
  tide_tensor x = matrix(1, 3, (const float[]){1, 2, 3});
  tide_tensor weight = matrix(3, 2, (const float[]){1, 0, 0, 1, 1, 1});
  tide_tensor logits = TIDE_APPLY("matmul", {"a", &x}, {"b", &weight});
  tide_tensor y = TIDE_APPLY("softmax_forward", {"x", &logits}, {"dim", .number = 2});
  tide_tensor host = TIDE_APPLY("clone", {"x", &y}, {"device", .text = "cpu"});
  memcpy(probabilities, host.data, 2 * sizeof(float));
}

static void multiply_wrongly(void *unused) {
  (void)unused;
  tide_tensor x = matrix(1, 3, (const float[]){1, 2, 3});
  TIDE_APPLY("matmul", {"a", &x}, {"b", &x});
}

int main(void) {
  const char *failure = tide_protect("multiply_wrongly", multiply_wrongly, NULL);
  printf("refused: %s\n", failure);

  float probabilities[2];
  failure = tide_protect("classify", classify, probabilities);
  if (failure) return fprintf(stderr, "%s\n", failure), 1;
  printf("probabilities: %.4f %.4f\n", probabilities[0], probabilities[1]);
  return 0;
}
