/* Kernels are compiled with these extensions and no others, so the list tells where they run. */

#include <string.h>

#include "runtime.h"

#ifdef __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the operating system must save, as bits of XCR0. */
enum { YMM = 0x06, ZMM = 0xe6 };

static const struct { const char *name; unsigned leaf, word, bit, registers; } extensions[] = {
    {"sse3", 1, ECX, bit_SSE3, 0},
    {"ssse3", 1, ECX, bit_SSSE3, 0},
    {"sse4.1", 1, ECX, bit_SSE4_1, 0},
    {"sse4.2", 1, ECX, bit_SSE4_2, 0},
    {"avx", 1, ECX, bit_AVX, YMM},
    {"f16c", 1, ECX, bit_F16C, YMM},
    {"fma", 1, ECX, bit_FMA, YMM},
    {"bmi", 7, EBX, bit_BMI, 0},
    {"bmi2", 7, EBX, bit_BMI2, 0},
    {"avx2", 7, EBX, bit_AVX2, YMM},
    {"avx512f", 7, EBX, bit_AVX512F, ZMM},
    {"avx512dq", 7, EBX, bit_AVX512DQ, ZMM},
    {"avx512bw", 7, EBX, bit_AVX512BW, ZMM},
    {"avx512vl", 7, EBX, bit_AVX512VL, ZMM},
    {"avx512vbmi", 7, ECX, bit_AVX512VBMI, ZMM},
    {"avx512vbmi2", 7, ECX, bit_AVX512VBMI2, ZMM},
};

static unsigned cpuid(unsigned leaf, unsigned word) {
  unsigned words[4] = {0};
  __get_cpuid_count(leaf, 0, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
  return words[word];
}

const char *optgraph_cpu_feature(size_t index) {
  unsigned saved = 0;
  if (cpuid(1, ECX) & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  for (size_t row = 0; row < sizeof extensions / sizeof *extensions; row++) {
    bool is_present = cpuid(extensions[row].leaf, extensions[row].word) & extensions[row].bit;
    if (is_present && !(extensions[row].registers & ~saved) && !index--) return extensions[row].name;
  }
  return NULL;
}

void optgraph_cpu_name(char name[static 49]) {
  unsigned words[13] = {0};
  for (unsigned n = 0; n < 12; n++) words[n] = cpuid(0x80000002 + n / 4, n % 4);
  memcpy(name, words, 49);
}

#else /* Other architectures get their baseline instructions. */

#if defined __aarch64__ && defined __linux__
#include <sys/auxv.h>
enum { ADVANCED_SIMD = 1 << 1 };
static bool has_neon(void) { return getauxval(AT_HWCAP) & ADVANCED_SIMD; }
#elif defined __aarch64__
static bool has_neon(void) { return true; }
#else
static bool has_neon(void) { return false; }
#endif

const char *optgraph_cpu_feature(size_t index) { return !index && has_neon() ? "neon" : NULL; }
void optgraph_cpu_name(char name[static 49]) { name[0] = 0; }

#endif

/* Whether this CPU has every extension in a list of names between spaces. */
static bool has_all(const char *list) {
  while (*list) {
    size_t length = strcspn(list, " ");
    const char *name;
    for (size_t index = 0; (name = optgraph_cpu_feature(index)); index++)
      if (strlen(name) == length && !memcmp(name, list, length)) break;
    if (!name) return false;
    list += length + strspn(list + length, " ");
  }
  return true;
}

int optgraph_first_that_runs(const char *const *lists, int count) {
  for (int n = 0; n < count; n++)
    if (has_all(lists[n])) return n;
  return -1;
}
