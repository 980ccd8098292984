/* Prints the instructions of one call of model_step, and the most bytes of stack that it used. */
#include <stdio.h>

#include "model.h"

#define CALLS 1024
#define PAINTED_WORDS 1024
#define PAINT 0xA5A5A5A5u
#define INSTRUCTIONS_PER_TICK 40 /* The timer counts down at 25 MHz. */

static volatile uint32_t *const timer = (volatile uint32_t *)0x40000000; /* Control, value, reload. */
static model_state state;
static float inputs[CALLS][MODEL_INPUT_LENGTH], output[MODEL_OUTPUT_LENGTH];

int main(void) {
  volatile uint32_t *stack;
  uint32_t start, ticks;
  int untouched = 0;
  FILE *file = fopen("inputs.bin", "rb");
  if (!file || fread(inputs, sizeof inputs, 1, file) != 1) return 1;
  model_reset(&state);

  __asm__ __volatile__("mov %0, sp" : "=r"(stack));
  stack -= PAINTED_WORDS;
  for (int i = 0; i < PAINTED_WORDS; i++) stack[i] = PAINT;
  timer[2] = timer[1] = UINT32_MAX;
  timer[0] = 1;
  start = timer[1];
  for (int call = 0; call < CALLS; call++) model_step(&state, inputs[call], output);
  ticks = start - timer[1];
  while (stack[untouched] == PAINT) untouched++;

  printf("%lu %d\n", (unsigned long)((uint64_t)ticks * INSTRUCTIONS_PER_TICK / CALLS), 4 * (PAINTED_WORDS - untouched));
  return 0;
}
