/* Names the digit in each clip. On a real board, only read_microphone and the printf change. */
#include <stdio.h>

#include "digits.h"

static digits_state state;

static int read_microphone(int16_t hop[DIGITS_INPUT_LENGTH]) {
  static FILE *recording;
  if (!recording) recording = fopen("microphone.bin", "rb");
  return recording && fread(hop, sizeof(int16_t), DIGITS_INPUT_LENGTH, recording) == DIGITS_INPUT_LENGTH;
}

int main(void) {
  int16_t hop[DIGITS_INPUT_LENGTH];
  float samples[DIGITS_INPUT_LENGTH], logits[DIGITS_OUTPUT_LENGTH];
  for (;;) {
    int best = 0;
    digits_reset(&state);
    for (int count = 0; count < HOPS_PER_CLIP; count++) {
      if (!read_microphone(hop)) return 0;
      for (int i = 0; i < DIGITS_INPUT_LENGTH; i++) samples[i] = hop[i] / 32768.0f;
      digits_step(&state, samples, logits); /* One frame of MFCC, and one step of the network. */
    }
    for (int i = 1; i < DIGITS_OUTPUT_LENGTH; i++) best = logits[i] > logits[best] ? i : best;
    printf("%d\n", best);
  }
}
