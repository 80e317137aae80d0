// What compiled kernels call in the emulator's runtime.
#pragma once

using Size = __SIZE_TYPE__;

struct Coordinates {
    unsigned x, y;
};

enum class Meeting { WARP_BARRIER, SHUFFLE, LOAD_MATRICES, MMA };

struct Offer {
    alignas(8) unsigned words[8];
};

enum class StateSpace { GENERIC, GLOBAL, SHARED };

struct Quad {
    unsigned words[4];
};

struct MmaSources {
    unsigned a[4], b[2], c[4];
};

// A compiled kernel.
struct Module {
    void (*call)(void**);
    const char* kinds;  // of its parameters: p, i, f, or V for a struct
    const int* sizes;
    char *start, *shared, *end;  // its code and constants, and then its static shared memory
};

#pragma GCC visibility push(default)
extern "C" {
__attribute__((const)) Coordinates emulator_thread_index();
__attribute__((const)) Coordinates emulator_block_index();
__attribute__((const)) Coordinates emulator_block_size();
__attribute__((const)) Coordinates emulator_grid_size();
__attribute__((const)) char* emulator_dynamic_shared();

void emulator_barrier();
void emulator_warp_barrier();
unsigned long long emulator_shuffle(unsigned mask, unsigned long long bits, int gap);
void emulator_atomic(void* at, Size size, long long value, bool maximum);

__attribute__((const)) Size emulator_shared_address(const void* at);
void emulator_load(StateSpace space, Size address, void* values, Size size);
void emulator_store(StateSpace space, Size address, const void* values, Size size);
void emulator_prefetch(Size address);
void emulator_copy(Size to, Size from, Size read);
void emulator_commit_copies();
void emulator_wait_for_copies(unsigned pending);
Quad emulator_load_matrices(Size row, bool transposed);
Quad emulator_mma(MmaSources sources, bool bf16);
void emulator_refuse(const char* why);
bool emulator_probe(int number);
}
#pragma GCC visibility pop
