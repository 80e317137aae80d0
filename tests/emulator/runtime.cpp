// The emulator's runtime: launches, the instructions of whole warps, and the calls that Python makes.
#include "runtime.h"

#include <numeric>
#include <random>

#include "threads.h"
#include "memory.h"
#include "traffic.h"

#define PUBLIC extern "C" __attribute__((visibility("default")))
#define CALLER __builtin_return_address(0)

void access(const void* caller, const void* at, Size size, Size alignment, bool write) {
    note_access(caller, at, size, alignment, check_access(at, size, alignment, write));
}

// g++ copies a struct in one access. A GPU moves one of 16 or 32 bytes in instructions of 16, which must be aligned.
#define HOOK(verb, size, write)                                     \
    PUBLIC void __tsan_##verb##size(void* at) {                     \
        if (!is_private(at)) access(CALLER, at, size, size, write); \
    }
#define HOOKS(size) HOOK(read, size, false) HOOK(write, size, true)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
PUBLIC void __tsan_read_range(void* at, Size size) { access(CALLER, at, size, size == 32 ? 16 : 4, false); }
PUBLIC void __tsan_write_range(void* at, Size size) { access(CALLER, at, size, size == 32 ? 16 : 4, true); }
PUBLIC void __tsan_init() {}

Coordinates emulator_thread_index() { return {thread, 0}; }
Coordinates emulator_block_index() { return block; }
Coordinates emulator_block_size() { return {n_threads, 1}; }
Coordinates emulator_grid_size() { return grid; }
char* emulator_dynamic_shared() { return dynamic_memory; }
void emulator_barrier() { wait_at(AT_BARRIER); }
void emulator_warp_barrier() { meet(Meeting::WARP_BARRIER, {}), ++fibres[thread].lap; }

void emulator_refuse(const char* why) { fail("%s", why); }

bool* reached;  // null unless coverage is being gathered: see probes.py

bool emulator_probe(int number) {
    if (reached) reached[number] = true;
    return false;
}

// Shared memory has addresses of its own: the static part from MAX_SHARED on, and the dynamic from twice that.
Size emulator_shared_address(const void* generic) {
    const char* const at = static_cast<const char*>(generic);
    if (static_shared.holds(at)) return MAX_SHARED + (at - static_shared.start);
    return Size(at - dynamic_memory) < MAX_SHARED ? 2 * MAX_SHARED + (at - dynamic_memory) : 0;
}

// Check an instruction's access, which must lie in the state space that it names, and return where the bytes are.
char* access_in(StateSpace space, const void* caller, Size address, Size size, bool write) {
    char* at = reinterpret_cast<char*>(address);
    if (space == StateSpace::SHARED) {
        const Size part = address / MAX_SHARED;
        if (part != 1 && part != 2) fail("%#zx is not an address in shared memory", address);
        at = (part == 1 ? static_shared : dynamic_shared).start + address % MAX_SHARED;
    }
    if (space == StateSpace::GLOBAL) allocation_of(at, size);
    access(caller, at, size, size, write);
    return at;
}

void emulator_load(StateSpace space, Size address, void* values, Size size) {
    memcpy(values, access_in(space, CALLER, address, size, false), size);
}

void emulator_store(StateSpace space, Size address, const void* values, Size size) {
    memcpy(access_in(space, CALLER, address, size, true), values, size);
}

void emulator_prefetch(Size address) { allocation_of(reinterpret_cast<char*>(address), 1); }

// An asynchronous copy may land at any time from its start to the wait for its group. So it counts as a write at both,
// and in between its bytes count as never written.
struct Copy {
    char* to;
    char bytes[16];
    unsigned group;
};

struct Copies {
    std::vector<Copy> pending;
    unsigned groups;  // that have been committed
} copies[MAX_THREADS];

void emulator_copy(Size to, Size from, Size read) {
    if (read != 0 && read != 16) fail("only copies that read 0 or 16 bytes are emulated");
    Copy copy = {access_in(StateSpace::SHARED, CALLER, to, 16, true), {}, copies[thread].groups};
    if (read) memcpy(copy.bytes, access_in(StateSpace::GLOBAL, CALLER, from, read, false), read);
    const Region& shared = dynamic_shared.holds(copy.to) ? dynamic_shared : static_shared;
    std::fill_n(shared.cells + (copy.to - shared.start) / CELL, 16 / CELL, Cell{});
    copies[thread].pending.push_back(copy);
}

void emulator_commit_copies() { ++copies[thread].groups; }

void emulator_wait_for_copies(unsigned later_groups) {
    auto& [pending, groups] = copies[thread];
    auto copy = pending.begin();
    for (; copy != pending.end() && groups - copy->group > later_groups; ++copy) {
        check_access(copy->to, 16, 16, true);
        memcpy(copy->to, copy->bytes, 16);
    }
    pending.erase(pending.begin(), copy);
}

// After a block, whose shared memory the next one gets.
void drop_copies() {
    for (unsigned i = 0; i < n_threads; ++i) {
        if (!copies[i].pending.empty() && !*fault)
            snprintf(fault, sizeof fault, "thread %u has left without waiting for a copy", i);
        copies[i].pending.clear();
    }
}

void emulator_atomic(void* at, Size size, long long value, bool maximum) {
    allocation_of(static_cast<char*>(at), size);
    if (Size(at) % size) fail("misaligned access of %zu bytes at %p", size, at);
    const long long old = size == 4 ? *static_cast<int*>(at) : *static_cast<long long*>(at);
    if (maximum ? value > old : value < old) memcpy(at, &value, size);
}

unsigned long long emulator_shuffle(unsigned mask, unsigned long long bits, int gap) {
    if (mask != ~0u) fail("only shuffles of whole warps are emulated");
    Offer offer = {};
    memcpy(offer.words, &bits, sizeof bits);
    memcpy(&bits, meet(Meeting::SHUFFLE, offer)[(thread ^ gap) % WARP].words, sizeof bits);
    return bits;
}

// The kernels take their fragment layouts from the PTX manual. These come from a second source, so that one misreading
// cannot be in both: the strides in CUTLASS's mma_traits_sm80.hpp and copy_traits_sm75.hpp.

unsigned half_of(const Offer& offer, int value) { return offer.words[value / 2] >> 16 * (value % 2) & 0xffff; }

Quad emulator_load_matrices(Size row, bool transposed) {
    Offer offer;
    memcpy(offer.words, access_in(StateSpace::SHARED, CALLER, row, 16, false), 16);
    const Offer* const rows = meet(Meeting::LOAD_MATRICES, offer);
    const int lane = thread % WARP;
    Quad result = {};
    for (int word = 0; word < 4; ++word)
        for (int half = 0; half < 2; ++half) {
            const int within = transposed ? 256 * (lane % 4) + 16 * (lane / 4) + 128 * half : 32 * lane + 16 * half;
            const int bit = 1024 * word + within;
            result.words[word] |= half_of(rows[bit / 128], bit % 128 / 16) << 16 * half;
        }
    return result;
}

Quad emulator_mma(MmaSources own, bool bf16) {
    static float a[16 * 16], b[8 * 16];  // column-major, (m, k) and (n, k)
    const Offer* const all = meet(Meeting::MMA, {{own.a[0], own.a[1], own.a[2], own.a[3], own.b[0], own.b[1]}});
    const int self = thread % WARP;
    for (int lane = 0; self == 0 && lane < WARP; ++lane) {  // lane 0 runs first, and for the whole warp
        if (!bf16) {  // tf32, of which tensor cores ignore the last 13 bits
            const auto value = [&](int i) { return __builtin_bit_cast(float, all[lane].words[i] & ~0x1fffu); };
            for (int i = 0; i < 4; ++i) a[16 * (lane % 4) + lane / 4 + 8 * (i % 2) + 64 * (i / 2)] = value(i);
            for (int i = 0; i < 2; ++i) b[8 * (lane % 4) + lane / 4 + 32 * i] = value(4 + i);
            continue;
        }
        const auto value = [&](int i) { return __builtin_bit_cast(float, half_of(all[lane], i) << 16); };
        for (int i = 0; i < 8; ++i)
            a[32 * (lane % 4) + lane / 4 + 16 * (i % 2) + 8 * (i / 2 % 2) + 128 * (i / 4)] = value(i);
        for (int i = 0; i < 4; ++i) b[16 * (lane % 4) + lane / 4 + 8 * (i % 2) + 64 * (i / 2)] = value(8 + i);
    }
    Quad d;
    for (int i = 0; i < 4; ++i) {
        const int at = 32 * (self % 4) + self / 4 + 16 * (i % 2) + 8 * (i / 2), m = at % 16, n = at / 16;
        float sum = __builtin_bit_cast(float, own.c[i]);
        for (int k = 0; k < (bf16 ? 16 : 8); ++k) sum += a[m + 16 * k] * b[n + 8 * k];
        d.words[i] = __builtin_bit_cast(unsigned, sum);
    }
    return d;
}

PUBLIC void emulator_allocate(char* start, Size size, int owner) {
    allocations[start + size] = {start, start + size, owner};
}

PUBLIC void emulator_free(char* start, Size size) {
    if (const Region& region = allocations[start + size]; region.cells) munmap(region.cells, region.cell_bytes());
    allocations.erase(start + size);
    recent = nullptr;
}

// The device that holds all these bytes, or -1.
PUBLIC int emulator_owner(char* start, Size size) {
    const auto found = allocations.upper_bound(start);
    const bool inside = found != allocations.end() && found->second.holds(start) && start + size <= found->second.end;
    return inside ? found->second.device : -1;
}

// Returns the fault, which is empty if there is none. Blocks before `first` along x are left out.
PUBLIC const char* emulator_launch(const Module* module, void** values, unsigned across, unsigned down,
                                   unsigned threads, Size shared_bytes, int on_device, unsigned first,
                                   Traffic* counts, bool* probes) {
    static std::minstd_rand random;
    kernel = module->call, arguments = values, grid = {across, down}, n_threads = threads;
    device = on_device, traffic = counts, reached = probes, recent = nullptr, launch_began = phase, *fault = 0;
    constants = {module->start, module->shared};
    static_shared = {module->shared, module->end, 0, shared_cells[0]};
    dynamic_shared = {dynamic_memory, dynamic_memory + shared_bytes, 0, shared_cells[1]};
    std::vector<unsigned> order((across - first) * down);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    for (unsigned index : order) {
        block = {first + index / down, index % down}, block_began = phase;
        run_block(count_warp);
        drop_copies();
        if (*fault) break;
    }
    sites.clear();
    collect_spans();
    return fault;
}

PUBLIC Size emulator_spans(const Size** first) {
    *first = spans.data();
    return spans.size();
}
