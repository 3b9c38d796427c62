// objc_msgSend(receiver, selector, ...) finds the method and jumps to it, with every argument
// register and the stack as the caller left them.

  .text
  .globl objc_msgSend
  .type objc_msgSend, %function
objc_msgSend:
#if defined(__x86_64__)
  .irp r, rdi, rsi, rdx, rcx, r8, r9
  push %\r
  .endr
  sub $136, %rsp
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movaps %xmm\n, 16 * \n(%rsp)
  .endr
  call metal_mock_look_up
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
  movaps 16 * \n(%rsp), %xmm\n
  .endr
  add $136, %rsp
  .irp r, r9, r8, rcx, rdx, rsi, rdi
  pop %\r
  .endr
  jmp *%rax
#elif defined(__aarch64__)
  .macro each_pair op
  \op x29, x30, [sp]
  \op x0, x1, [sp, 16]
  \op x2, x3, [sp, 32]
  \op x4, x5, [sp, 48]
  \op x6, x7, [sp, 64]
  \op x8, x9, [sp, 80]  // x8 holds the address for a large result.
  \op q0, q1, [sp, 96]
  \op q2, q3, [sp, 128]
  \op q4, q5, [sp, 160]
  \op q6, q7, [sp, 192]
  .endm
  sub sp, sp, 224
  each_pair stp
  bl metal_mock_look_up
  mov x16, x0
  each_pair ldp
  add sp, sp, 224
  br x16
#else
#error "the mock runs on x86-64 and arm64"
#endif

  .section .note.GNU-stack, "", %progbits
