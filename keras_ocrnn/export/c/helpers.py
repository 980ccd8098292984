"""The C functions that a step may call. A file gets only those that it uses."""

import re
import textwrap

import numpy as np

from keras_ocrnn.export.c import products

_TANH_TABLE = np.minimum(np.round(np.tanh(np.arange(257) / 32) * 2**16), 2**16 - 1).astype(int)
_TANH_LINES = textwrap.fill(", ".join(map(str, _TANH_TABLE)), 116, initial_indent="    ", subsequent_indent="    ")

# Each may use those before it.
_HELPERS = {
    "INLINE": """
#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif""",
    "UNROLLED": """
#if defined(__GNUC__) && __GNUC__ >= 8
#define UNROLLED _Pragma("GCC unroll 2")
#else
#define UNROLLED
#endif""",
    "multiply_add": """
#if defined(__GNUC__) && (defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA))
#define multiply_add(a, b, c) __builtin_fmaf(a, b, c)
#else
#define multiply_add(a, b, c) ((a) * (b) + (c))
#endif""",
    "larger": "INLINE float larger(float a, float b) { return a < b ? b : a; }",
    "smaller": "INLINE float smaller(float a, float b) { return a > b ? b : a; }",
    "larger_int": "INLINE int32_t larger_int(int32_t a, int32_t b) { return a < b ? b : a; }",
    "smaller_int": "INLINE int32_t smaller_int(int32_t a, int32_t b) { return a > b ? b : a; }",
    "magnitude": "INLINE int32_t magnitude(int32_t a) { return a < 0 ? -a : a; }",
    "quotient": "INLINE int32_t quotient(int32_t a, int32_t b) { return b ? a / b : 0; }",
    "floor_quotient": """
INLINE int32_t floor_quotient(int32_t a, int32_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }""",
    "whole": """
/* Without its fraction. NaN and numbers that do not fit give zero. */
INLINE int32_t whole(float x) { return x > -2147483648.0f && x < 2147483648.0f ? (int32_t)x : 0; }""",
    "to_int16": """
/* The nearest 16-bit integer. NaN gives zero. */
INLINE int16_t to_int16(float x) {
  if (x > -32767.0f && x < 32767.0f) return (int16_t)(x < 0 ? x - 0.5f : x + 0.5f);
  return (int16_t)(x > 0 ? 32767 : x < 0 ? -32767 : 0);
}""",
    "high_half": "INLINE int32_t high_half(int32_t a, int32_t b) { return (int32_t)((int64_t)a * b >> 32); }",
    "high_of_48": """
#if defined(__GNUC__) && defined(__ARM_FEATURE_DSP)
INLINE int32_t high_of_48(int32_t a, int16_t b) {
  int32_t result;
  __asm__("smulwb %0, %1, %2" : "=r"(result) : "r"(a), "r"(b));
  return result;
}
#else
INLINE int32_t high_of_48(int32_t a, int16_t b) { return (int32_t)((int64_t)a * b >> 16); }
#endif""",
    "round_shift": "INLINE int32_t round_shift(int32_t a, int bits) { return ((a >> (bits - 1)) + 1) >> 1; }",
    "SATURATE": """
/* The nearest integer of so many bits. */
#if defined(__GNUC__) && defined(__ARM_FEATURE_SAT)
#define SATURATE(a, bits) ((int32_t)__builtin_arm_ssat(a, bits))
#else
INLINE int32_t within(int32_t a, int32_t limit) { return a < -limit ? -limit : a >= limit ? limit - 1 : a; }
#define SATURATE(a, bits) within(a, INT32_C(1) << ((bits) - 1))
#endif""",
    "tanh_int": f"""
/* From 2^-16 to 2^-27, for -8 <= x < 8. It interpolates between steps of 1/32. */
static int32_t tanh_int(int32_t x) {{
  static const uint16_t table[257] = {{
{_TANH_LINES}
  }};
  const int32_t size = x < 0 ? ~x : x, below = table[size >> 11], above = table[(size >> 11) + 1];
  const int32_t y = below * 2048 + (above - below) * (size & 2047);
  return x < 0 ? -y : y;
}}""",
    "add_quad": """
/* Adds four products. The weights are in the order 0, 2, 1, 3, in which Arm's DSP instructions unpack them. */
#if defined(__GNUC__) && defined(__ARM_FEATURE_SIMD32) && !defined(__ARM_BIG_ENDIAN)
INLINE int32_t add_quad(int32_t sum, const int8_t *w, const int16_t *x) {
  int32_t weights, first, second, x01, x23;
  __builtin_memcpy(&weights, w, 4);
  __builtin_memcpy(&x01, x, 4);
  __builtin_memcpy(&x23, x + 2, 4);
  __asm__("sxtb16 %0, %1" : "=r"(first) : "r"(weights));
  __asm__("sxtb16 %0, %1, ror #8" : "=r"(second) : "r"(weights));
  return __builtin_arm_smlad(second, x23, __builtin_arm_smlad(first, x01, sum));
}
#else
INLINE int32_t add_quad(int32_t sum, const int8_t *w, const int16_t *x) {
  return sum + (int32_t)w[0] * x[0] + (int32_t)w[2] * x[1] + (int32_t)w[1] * x[2] + (int32_t)w[3] * x[3];
}
#endif""",
    "banded_product": """
/* y = w x, where each row has weights only from one column up to another. */
static void banded_product(const float *w, const int32_t *bands, int rows, const float *x, float *y) {
  for (; rows > 0; rows--, bands += 2) {
    float sum = 0;
    for (int32_t i = bands[0]; i < bands[1]; i++, w++) sum = multiply_add(*w, x[i], sum);
    *y++ = sum;
  }
}""",
    "slide": """
/* Puts new rows into a ring, and keeps the sum of each column. A second sum starts anew at every turn of the ring
 * and then replaces the first, so that rounding cannot gather. */
static void slide(float *ring, float *sums, int32_t *oldest, int32_t length, int width, int rows, const float *x) {
  float *const of_this_turn = sums + width;
  for (; rows > 0; rows--, x += width) {
    float *const row = ring + *oldest * width;
    *oldest = *oldest + 1 < length ? *oldest + 1 : 0;
    for (int i = 0; i < width; i++) {
      of_this_turn[i] += x[i];
      sums[i] = *oldest ? sums[i] + (x[i] - row[i]) : of_this_turn[i];
      if (!*oldest) of_this_turn[i] = 0;
      row[i] = x[i];
    }
  }
}""",
    "slide_int": """
/* Puts new rows into a ring, and keeps the sum of each column. The ring has only the high bytes. What they leave out is
 * carried on to the next row, so a sum is off by at most one such remainder. */
static void slide_int(int8_t *ring, int32_t *sums, int32_t *oldest, int32_t length, int width, int rows,
                      const int16_t *x) {
  int32_t *const carried = sums + width;
  for (; rows > 0; rows--, x += width) {
    int8_t *const row = ring + *oldest * width;
    *oldest = *oldest + 1 < length ? *oldest + 1 : 0;
    for (int i = 0; i < width; i++) {
      const int32_t value = smaller_int(larger_int(x[i], -127 * 256), 127 * 256);
      const int32_t high = (value + carried[i] + 128) >> 8;
      carried[i] += value - high * 256;
      sums[i] += value - (int32_t)row[i] * 256;
      row[i] = (int8_t)high;
    }
  }
}""",
    "real_fft": """
/* The size / 2 + 1 complex bins of a real signal. `turns` has exp(-2 pi i k / size) for k < size / 2. */
static void real_fft(const float *turns, int size, const float *x, float *y) {
  /* Pairs of samples are taken as complex numbers, and transformed in the usual way. */
  for (int from = 0, to = 0; from < size; from += 2) {
    int bit = size / 2;
    y[to] = x[from];
    y[to + 1] = x[from + 1];
    for (; to & bit; bit /= 2) to ^= bit;
    to |= bit;
  }
  for (int span = 2; span < size; span *= 2) {
    for (int k = 0; k < span; k += 2) {
      const float *const turn = turns + k * (size / span);
      const float cosine = turn[0], sine = turn[1];
      for (int i = k; i < size; i += 2 * span) {
        float *const a = y + i, *const b = a + span;
        const float re = cosine * b[0] - sine * b[1], im = cosine * b[1] + sine * b[0], a_re = a[0], a_im = a[1];
        a[0] = a_re + re;
        a[1] = a_im + im;
        b[0] = a_re - re;
        b[1] = a_im - im;
      }
    }
  }
  /* Mirrored bins give the spectra of the even and of the odd samples, and those give the whole. */
  y[size] = y[0];
  y[size + 1] = y[1];
  for (int k = 0; k <= size / 2; k += 2) {
    float *const a = y + k, *const b = y + size - k;
    const float even_re = 0.5f * (a[0] + b[0]), even_im = 0.5f * (a[1] - b[1]);
    const float odd_re = 0.5f * (a[1] + b[1]), odd_im = 0.5f * (b[0] - a[0]);
    const float re = turns[k] * odd_re - turns[k + 1] * odd_im, im = turns[k] * odd_im + turns[k + 1] * odd_re;
    a[0] = even_re + re;
    a[1] = even_im + im;
    b[0] = even_re - re;
    b[1] = im - even_im;
  }
}""",
}
_SIGNED_SHIFTS = """
/* C leaves open whether >> keeps the sign. This stops a compiler with which it does not. */
typedef char shifts_keep_the_sign[-1 >> 1 == -1 ? 1 : -1];"""


def used_by(code: str) -> list[str]:
    """The definitions that these statements need."""
    definitions = [
        (products.integer_kernel if kind else products.float_kernel)(int(rows), int(columns))
        for kind, rows, columns in dict.fromkeys(re.findall(r"\bproduct(_int)?_(\d+)x(\d+)\(", code))
    ]
    code += "".join(definitions)
    for name, definition in reversed(_HELPERS.items()):
        if re.search(rf"(?<![\w>]){name}[( ](?!\*/)", code):
            definitions.insert(0, definition.strip())
            code += definition
    return [_SIGNED_SHIFTS.strip()] * (">>" in code) + definitions
