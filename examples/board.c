/* Starts a program on QEMU's Cortex-M4 board. A real board's SDK has its own such file. */
#include <stdint.h>
#include <stdlib.h>

extern void _start(void); /* The C library's, which calls main. */

static void reset(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* Turns the FPU on. */
  _start();
}

static void fault(void) { _Exit(70); }

static const struct {
  uint32_t stack_top;
  void (*handlers[3])(void);
} vectors __attribute__((section(".vectors"), used)) = {0x20400000, {reset, fault, fault}};
