/* The AMD instructions that Fulmen asks the compiler for, under the compiler's names. */
#ifndef EMULATOR_INSTRUCTIONS_H
#define EMULATOR_INSTRUCTIONS_H

#include <stdint.h>

// NOLINTBEGIN(bugprone-reserved-identifier)
int __builtin_amdgcn_ds_bpermute(int byte_address, int word);
int __builtin_amdgcn_ds_swizzle(int word, int pattern);
int __builtin_amdgcn_update_dpp(int old, int word, int control, int rows, int banks, bool zeros);
int __builtin_amdgcn_readlane(int word, int lane);
int __builtin_amdgcn_readfirstlane(int word);
void __builtin_amdgcn_wave_barrier();
inline void __builtin_amdgcn_fence(int, const char *) {}
inline void __builtin_amdgcn_sched_barrier(int) {}
void __builtin_amdgcn_s_sleep(int);

uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selectors);
float __builtin_amdgcn_exp2f(float x);
float __builtin_amdgcn_rcpf(float x);

#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
int __builtin_amdgcn_cvt_pk_fp8_f32(float first, float second, int old, bool upper);
int __builtin_amdgcn_cvt_pk_bf8_f32(float first, float second, int old, bool upper);
#endif

namespace emulator {

#ifdef __GFX11__
constexpr int OPERAND_TERMS = 16;
#else
constexpr int OPERAND_TERMS = 256 / FM_HIP_WAVE;
#endif
using bf16_operand = short __attribute__((vector_size(2 * OPERAND_TERMS)));
using f16_operand = _Float16 __attribute__((vector_size(2 * OPERAND_TERMS)));
using sums = float __attribute__((vector_size(1024 / FM_HIP_WAVE)));

sums multiply(bf16_operand a, bf16_operand b, sums c);
sums multiply(f16_operand a, f16_operand b, sums c);

#ifdef __GFX12__
using fp8_operand = int __attribute__((vector_size(8)));
#else
using fp8_operand = int64_t;
#endif
sums multiply_fp8(fp8_operand a, fp8_operand b, sums c);

} // namespace emulator

#if FM_HIP_WAVE == 64
uint64_t __builtin_amdgcn_ballot_w64(bool vote);
uint64_t __builtin_amdgcn_s_memrealtime();
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) emulator::multiply(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) emulator::multiply(a, b, c)
#else
uint32_t __builtin_amdgcn_ballot_w32(bool vote);
uint64_t __builtin_amdgcn_s_sendmsg_rtnl(unsigned message);
int __builtin_amdgcn_permlanex16(int old, int word, uint32_t low, uint32_t high, bool, bool);
#endif

#if defined(__gfx942__) || defined(__gfx950__)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, c, ...) emulator::multiply_fp8(a, b, c)
#elif defined(__GFX11__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 emulator::multiply
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 emulator::multiply
#elif defined(__GFX12__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 emulator::multiply
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 emulator::multiply
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12 emulator::multiply_fp8
#endif
// NOLINTEND(bugprone-reserved-identifier)

#endif
