// Defines void emulator_switch(void** save, void* load). fiber.cc depends on the frame's layout.

  .text
  .globl emulator_switch
  .hidden emulator_switch
  .type emulator_switch, %function
emulator_switch:
#if defined(__x86_64__)
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
#elif defined(__aarch64__)
  .macro each_pair op
  \op x29, x30, [sp]
  \op x19, x20, [sp, 16]
  \op x21, x22, [sp, 32]
  \op x23, x24, [sp, 48]
  \op x25, x26, [sp, 64]
  \op x27, x28, [sp, 80]
  \op d8, d9, [sp, 96]
  \op d10, d11, [sp, 112]
  \op d12, d13, [sp, 128]
  \op d14, d15, [sp, 144]
  .endm
  sub sp, sp, 160
  each_pair stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  each_pair ldp
  add sp, sp, 160
  ret
#else
#error "the emulator runs on x86-64 and arm64"
#endif

  .section .note.GNU-stack, "", %progbits
