/* A user's program: quantizes one row, and prints the library's version if the result is right. */
#include <fulmen.h>
#include <stdio.h>

int main(void) {
  float x[2] = {448, -1};
  uint8_t out[2] = {0};
  float scale = 0;
  const fm_quantize_args args = {
      .struct_size = sizeof args,
      .x = {.data = x, .dtype = FM_F32, .ndim = 1, .shape = {2}},
      .out = {.data = out, .dtype = FM_E4M3, .ndim = 1, .shape = {2}},
      .scales = {.data = &scale, .dtype = FM_F32},
  };
  if (fm_quantize(&args, NULL) != FM_OK || out[0] != 0x7e || out[1] != 0xb8 || scale != 1) {
    fprintf(stderr, "got %#x, %#x and scale %g. %s\n", out[0], out[1], scale, fm_last_error());
    return 1;
  }
  puts(fm_version());
  return 0;
}
