/* Classifies a stream that never ends. On a real board, only read_sensor and the printf change. */
#include <stdio.h>

#include "activity.h"

static activity_state state;

static int read_sensor(float sample[ACTIVITY_INPUT_LENGTH]) {
  static FILE *recording;
  if (!recording) recording = fopen("sensor.bin", "rb");
  return recording && fread(sample, sizeof(float), ACTIVITY_INPUT_LENGTH, recording) == ACTIVITY_INPUT_LENGTH;
}

int main(void) {
  float sample[ACTIVITY_INPUT_LENGTH], logits[ACTIVITY_OUTPUT_LENGTH];
  activity_reset(&state);
  for (int waiting = REPORT_EVERY; read_sensor(sample);) {
    activity_step(&state, sample, logits); /* The logits cover the latest window, after every sample. */
    if (--waiting == 0) {
      int best = 0;
      for (int i = 1; i < ACTIVITY_OUTPUT_LENGTH; i++) best = logits[i] > logits[best] ? i : best;
      printf("%d\n", best);
      waiting = REPORT_EVERY;
    }
  }
  return 0;
}
