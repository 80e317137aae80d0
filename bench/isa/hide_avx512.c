// Hide AVX-512 from this process, for libraries that ask the processor and have no setting.
//
// Linux can make the CPUID instruction fault. The handler runs it for real, and clears the bits of what came after
// AVX2. New threads inherit the faulting, and exec ends it. Libraries ask once, so no timed loop pays for it.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define BIT(n) (1u << (n))

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t *fault, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *code = (const unsigned char *)registers[REG_RIP];
    if (fault->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
        signal(number, SIG_DFL);  // a real crash
        raise(number);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) {
        b &= ~(BIT(16) | BIT(17) | BIT(21) | BIT(26) | BIT(27) | BIT(28) | BIT(30) | BIT(31));  // F, DQ, ... BW, VL
        c &= ~(BIT(1) | BIT(6) | BIT(11) | BIT(12) | BIT(14));                   // VBMI, VBMI2, VNNI, BITALG, VPOPCNTDQ
        d &= ~(BIT(2) | BIT(3) | BIT(8) | BIT(22) | BIT(23) | BIT(24) | BIT(25));  // 4VNNIW, ... FP16, and AMX
    } else if (leaf == 7 && subleaf == 1) {
        a &= ~(BIT(5) | BIT(21));  // BF16, AMX-FP16
        d &= ~BIT(19);             // AVX10
    }
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

// Returns 1, or 0 if the processor or the kernel cannot make CPUID fault.
int hide_avx512(void) {
    if (allow_cpuid(0)) return 0;
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    return !sigaction(SIGSEGV, &action, 0);
}
