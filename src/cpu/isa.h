/* The instruction set that this copy of a *_cpu.c file is compiled for. The build defines FM_ISA
 * as its name, FM_ISA_BACKEND as its back end, FM_LANES, and what it has of these:
 *   FM_NEON        its vectors are NEON's; else four lanes are plain C
 *   FM_BF16_WORDS  it multiplies pairs of bf16. The value is the set to use for f16 and f32.
 *   FM_TILES       it does so on AMX's tiles, or with FM_MODELS_TILES on a model of them */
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
