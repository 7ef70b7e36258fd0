/* What the instructions do. No AMD GPU has confirmed it. */
#include "fibers.h"

#include <chrono>

using namespace emulator;

namespace {

constexpr int ROW = 16;

const meeting &bring(int word, const char *instruction) {
  next_meeting().words[lane()] = word;
  return attend(instruction);
}

int word_of(const meeting &met, int source) {
  return met.present >> source & 1 ? met.words[source] : 0;
}

uint64_t ballot(bool vote) {
  const meeting &met = bring(vote, "ballot");
  uint64_t votes = 0;
  for (int i = 0; i < WAVE; i++)
    votes |= (uint64_t)met.words[i] << i;
  return votes & met.present;
}

/* Within the row, or -1. */
int dpp_source(int control, int own) {
  const int operand = control % 16;
  if (control < 0x100)
    return (own & ~3) | (control >> own % 4 * 2 & 3);
  if (control > 0x110 && control < 0x120)
    return own >= operand ? own - operand : -1;
  if (control > 0x120 && control < 0x130)
    return (own + ROW - operand) % ROW;
  if (control == 0x140)
    return 15 - own;
  if (control == 0x141)
    return own / 8 * 8 + 7 - own % 8;
  if (WAVE == 32 && control >= 0x160 && control < 0x170)
    return own ^ operand;
  fault("an unknown control of DPP");
}

uint64_t clock_ticks() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
#ifdef __gfx90a__
  return now / std::chrono::nanoseconds(40);
#else
  return now / std::chrono::nanoseconds(10);
#endif
}

float flushed(float x, float least = 0x1p-126f) { return fabsf(x) < least ? copysignf(0, x) : x; }

/* The term that is element i of this lane's operand, and the line of sum i. */
int term_of(int i) {
#ifdef __GFX11__
  return i;
#elif defined(__GFX12__)
  return i / 4 * 8 + lane() / 16 * 4 + i % 4;
#else
  return lane() / 16 * 4 + i;
#endif
}

int line_of(int i) {
#ifdef __GFX11__
  return 2 * i + lane() / 16;
#else
  return lane() / 16 * (256 / WAVE) + i;
#endif
}

float widened(short bf16) { return __builtin_bit_cast(float, (uint32_t)bf16 << 16); }
float widened(_Float16 x) {
#ifdef __gfx90a__
  return flushed(x, 0x1p-14f);
#else
  return x;
#endif
}

/* gfx942's e4m3 is FNUZ, with a bias of 8 and 0x80 for its NaN. The others' is OCP's. */
float widened(uint8_t e4m3) {
#ifdef __gfx942__
  const int bias = 8;
  const bool is_nan = e4m3 == 0x80;
#else
  const int bias = 7;
  const bool is_nan = (e4m3 & 0x7f) == 0x7f;
#endif
  const int exponent = e4m3 >> 3 & 15, significand = (e4m3 & 7) + (exponent ? 8 : 0);
  const float magnitude = (float)(significand << max(exponent, 1)) / (float)(8 << bias);
  return is_nan ? NAN : e4m3 & 0x80 ? -magnitude : magnitude;
}

/* Once each lane has put its terms in the next meeting. */
sums add_products(int depth, sums c) {
  const meeting &met = attend("a matrix product");
  if (met.present != ~uint64_t{0} >> (64 - WAVE))
    fault("a matrix product lacks some lanes");
  for (int k = 0; k < depth; k++)
    for (int i = 0; i < 256 / WAVE; i++)
      c[i] = fmaf(met.a[k][line_of(i)], met.b[lane() % 16][k], c[i]);
  return c;
}

template <class Operand> sums multiply_tiles(Operand a, Operand b, sums c) {
  meeting &next = next_meeting();
  const int own = lane() % 16;
  const bool repeats = OPERAND_TERMS == 16 && next.given >> (lane() ^ 16) & 1;
  next.given |= uint64_t{1} << lane();
  const auto put = [&](float &place, float x) {
    if (repeats && __builtin_bit_cast(int, place) != __builtin_bit_cast(int, x))
      fault("the halves of a wave have different operands");
    place = x;
  };
  for (int i = 0; i < OPERAND_TERMS; i++) {
    put(next.a[term_of(i)][own], widened(a[i]));
    put(next.b[own][term_of(i)], widened(b[i]));
  }
  return add_products(16, c);
}

} // namespace

sums emulator::multiply(bf16_operand a, bf16_operand b, sums c) { return multiply_tiles(a, b, c); }
sums emulator::multiply(f16_operand a, f16_operand b, sums c) { return multiply_tiles(a, b, c); }

/* Each row of lanes has the next eight terms, from the lowest byte up. */
sums emulator::multiply_fp8(fp8_operand a, fp8_operand b, sums c) {
  meeting &next = next_meeting();
  for (int i = 0, k = lane() / 16 * 8; i < 8; i++, k++) {
    next.a[k][lane() % 16] = widened((uint8_t)(__builtin_bit_cast(uint64_t, a) >> 8 * i));
    next.b[lane() % 16][k] = widened((uint8_t)(__builtin_bit_cast(uint64_t, b) >> 8 * i));
  }
  return add_products(WAVE / 2, c);
}

// NOLINTBEGIN(bugprone-reserved-identifier)
int __builtin_amdgcn_ds_bpermute(int byte_address, int word) {
  return word_of(bring(word, "a read of a lane"), byte_address / 4 & (WAVE - 1));
}

/* As that, since FM_IS_CONSTANT sends all lanes here, whichever lanes they name. */
int __builtin_amdgcn_readlane(int word, int lane) {
  return __builtin_amdgcn_ds_bpermute(4 * lane, word);
}

int __builtin_amdgcn_readfirstlane(int word) {
  const meeting &met = bring(word, "readfirstlane");
  return met.words[__builtin_ctzll(met.present)];
}

int __builtin_amdgcn_ds_swizzle(int word, int pattern) {
  if (pattern >> 15)
    fault("an unknown mode of ds_swizzle");
  const int source = ((lane() & pattern) | pattern >> 5) ^ pattern >> 10;
  return word_of(bring(word, "ds_swizzle"), (lane() & 32) | (source & 31));
}

int __builtin_amdgcn_update_dpp(int old, int word, int control, int rows, int banks, bool zeros) {
  const meeting &met = bring(word, "DPP");
  const int source = dpp_source(control, lane() % ROW);
  if (!(rows >> lane() / ROW & 1) || !(banks >> lane() % ROW / 4 & 1) || (source < 0 && !zeros))
    return old;
  return source < 0 ? 0 : word_of(met, lane() / ROW * ROW + source);
}

void __builtin_amdgcn_wave_barrier() { attend("wave_barrier"); }

void __builtin_amdgcn_s_sleep(int) { wait_a_little(); }

#if FM_HIP_WAVE == 64
uint64_t __builtin_amdgcn_ballot_w64(bool vote) { return ballot(vote); }
uint64_t __builtin_amdgcn_s_memrealtime() { return clock_ticks(); }
#else
uint32_t __builtin_amdgcn_ballot_w32(bool vote) { return (uint32_t)ballot(vote); }
uint64_t __builtin_amdgcn_s_sendmsg_rtnl(unsigned) { return clock_ticks(); }

int __builtin_amdgcn_permlanex16(int, int word, uint32_t low, uint32_t high, bool, bool) {
  const int source = (int)(((uint64_t)high << 32 | low) >> lane() % ROW * 4 & 15);
  return word_of(bring(word, "permlanex16"), (~lane() & ROW) + source);
}
#endif

uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selectors) {
  if (selectors & 0xf8f8f8f8)
    fault("an unknown selector of v_perm");
  uint32_t bytes = 0;
  for (int shift = 0; shift < 32; shift += 8)
    bytes |= (((uint64_t)high << 32 | low) >> (selectors >> shift & 7) * 8 & 255) << shift;
  return bytes;
}

float __builtin_amdgcn_exp2f(float x) { return flushed(exp2f(x)); }
float __builtin_amdgcn_rcpf(float x) { return flushed(1 / flushed(x)); }

#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
/* Of a magnitude that the format holds, since the targets differ over the others. */
static int fp8_code(float x, int fraction_bits) {
#ifdef __gfx942__
  const int bias = 1 << (6 - fraction_bits); /* FNUZ */
#else
  const int bias = (1 << (6 - fraction_bits)) - 1;
#endif
  if (!(x >= 0 && x <= 57344))
    fault("a conversion to FP8 is out of range");
  const int exponent = x ? max(ilogbf(x), 1 - bias) : 1 - bias;
  return ((exponent + bias - 1) << fraction_bits) + (int)rintf(ldexpf(x, fraction_bits - exponent));
}

static int fp8_pair(float first, float second, int old, bool upper, int fraction_bits) {
  const int pair = fp8_code(first, fraction_bits) | fp8_code(second, fraction_bits) << 8;
  return upper ? (old & 0xffff) | pair << 16 : (old & ~0xffff) | pair;
}

int __builtin_amdgcn_cvt_pk_fp8_f32(float first, float second, int old, bool upper) {
  return fp8_pair(first, second, old, upper, 3);
}
int __builtin_amdgcn_cvt_pk_bf8_f32(float first, float second, int old, bool upper) {
  return fp8_pair(first, second, old, upper, 2);
}
#endif
// NOLINTEND(bugprone-reserved-identifier)
