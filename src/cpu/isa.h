/* The instruction set that this copy of a *_cpu.c file is compiled for. The build defines FM_ISA
 * as its name, FM_ISA_BACKEND as its back end, and one of FM_ISA_GENERIC, FM_ISA_AVX2,
 * FM_ISA_AVX512 and FM_ISA_AVX512_BF16. */
#ifndef FM_CPU_ISA_H
#define FM_CPU_ISA_H

#define FM_ISA_JOIN(stem, isa) stem##_##isa
#define FM_ISA_EXPAND(stem, isa) FM_ISA_JOIN(stem, isa)
#define FM_ISA_QUOTE(isa) #isa
#define FM_ISA_TEXT(isa) FM_ISA_QUOTE(isa)

/* fm_x becomes fm_x_avx2. */
#define FM_ISA_SYMBOL(stem) FM_ISA_EXPAND(stem, FM_ISA)
/* "x" becomes "x.avx2". */
#define FM_ISA_KERNEL_NAME(operation) operation "." FM_ISA_TEXT(FM_ISA)

#endif
