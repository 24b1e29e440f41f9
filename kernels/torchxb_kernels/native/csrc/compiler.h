/* What GCC, Clang and MSVC spell differently. */
#ifndef TXB_COMPILER_H
#define TXB_COMPILER_H

#include <stdint.h>

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define TXB_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define TXB_ARM 1
#endif

#if defined(__GNUC__) || defined(__clang__)
#define USES(features) __attribute__((target(features)))
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NEVER_INLINE static __attribute__((noinline))
#define UNLIKELY(condition) __builtin_expect(condition, 0)
/* Before a loop with a small constant count, so that the arrays which it indexes stay in registers. */
#define UNROLLED _Pragma("GCC unroll 8")
/* Without the empty asm, GCC finds that a function of prefetches does nothing, and drops its calls. */
#define PREFETCH(address) do { __builtin_prefetch(address); __asm__ volatile(""); } while (0)
ALWAYS_INLINE unsigned lowest_bit(uint64_t bits) { return (unsigned)__builtin_ctzll(bits); }
#else
#include <intrin.h>
#define USES(features)
#define NEVER_INLINE static __declspec(noinline)
#define UNLIKELY(condition) (condition)
#define UNROLLED
#define ALWAYS_INLINE static __forceinline
#ifdef TXB_X86
#define PREFETCH(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#else
#define PREFETCH(address) __prefetch(address)
#endif
ALWAYS_INLINE unsigned lowest_bit(uint64_t bits) {
    unsigned long index;
    _BitScanForward64(&index, bits);
    return index;
}
#endif

#endif
