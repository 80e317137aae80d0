// Every access that a kernel makes, checked for bounds, alignment and races.
//
// Kernels are compiled with -fsanitize=thread, which puts a call before each access. This runtime answers those calls.
// A race is found from what the accesses are, so it does not depend on the order in which the fibres happen to run.
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <vector>

constexpr Size CELL = 2, PAGE = 512, MAX_SHARED = 256 << 10;
constexpr int LAZY = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
constexpr unsigned short SEVERAL = 0xffff, LANES = 0x8000;  // readers: of several warps; of one, with its first thread

// The last accesses to two bytes.
struct Cell {
    unsigned written, read;  // in which phase
    unsigned short writer, reader;
    unsigned short write_lap, read_lap;
};

struct Region {
    char *start, *end;
    int device;
    Cell* cells;
    std::vector<bool> is_touched;  // for each PAGE, by this launch

    Size cell_bytes() const { return ((end - start) / CELL + 1) * sizeof(Cell); }
    bool holds(const char* at) const { return start <= at && at < end; }
};

std::map<const char*, Region> allocations;  // by their ends
std::vector<std::pair<Region*, Size>> touched;  // pages
Region* recent;
int device;
unsigned launch_began, block_began;  // phases

alignas(128) char dynamic_memory[MAX_SHARED];
Cell shared_cells[2][MAX_SHARED / CELL];
Region static_shared, dynamic_shared, constants;

enum Space { PRIVATE, SHARED, GLOBAL };

void check_order(Cell* cell, Size size, bool write, Space space) {
    const auto other_block = [&](unsigned when) {
        return space == GLOBAL && launch_began < when && when <= block_began;
    };
    const char* const name = space == SHARED ? "shared" : "global";
    const unsigned short lap = fibres[thread].lap, lanes = LANES | thread / WARP * WARP;
    const auto in_warp = [&](unsigned who) { return (LANES | who / WARP * WARP) == lanes; };
    const auto races = [&](unsigned when, unsigned who, unsigned short in_lap) {
        return when == phase && who != thread && (in_lap == lap || !in_warp(who));
    };
    for (Cell* const end = cell + (size + 1) / CELL; cell < end; ++cell) {
        if (races(cell->written, cell->writer, cell->write_lap) || other_block(cell->written))
            fail("race in %s memory with a write by thread %u", name, cell->writer);
        if (write) {
            if (races(cell->read, cell->reader, cell->read_lap) || other_block(cell->read))
                fail("race in %s memory with a read by another thread", name);
            cell->written = phase, cell->writer = thread, cell->write_lap = lap;
        } else if (space == SHARED && cell->written <= block_began) {
            fail("read of shared memory that has not been written");
        } else if (!other_block(cell->read)) {
            cell->reader = !races(cell->read, cell->reader, cell->read_lap) ? thread
                           : in_warp(cell->reader)                          ? lanes
                                                                            : SEVERAL;
            cell->read = phase, cell->read_lap = lap;
        }
    }
}

Region& allocation_of(char* at, Size size) {
    if (!recent || !recent->holds(at)) {
        const auto found = allocations.upper_bound(at);
        if (found == allocations.end() || !found->second.holds(at))
            fail("out of bounds: %zu bytes at %p, which is not device memory", size, at);
        recent = &found->second;
        if (recent->device != device) fail("access to the memory of device %d", recent->device);
    }
    if (at + size > recent->end) fail("out of bounds: %zu bytes at %p pass the end of an allocation", size, at);
    return *recent;
}

inline bool is_private(const void* at) { return Size(static_cast<const char*>(at) - stacks[thread]) < STACK_BYTES; }

Space check_access(const void* address, Size size, Size alignment, bool write) {
    char* const at = const_cast<char*>(static_cast<const char*>(address));
    if (is_private(at) || (constants.holds(at) && !write)) return PRIVATE;
    if (Size(at) % alignment) fail("misaligned access of %zu bytes at %p", size, at);
    for (const Region* shared : {&static_shared, &dynamic_shared})
        if (shared->holds(at) && at + size <= shared->end) {
            check_order(shared->cells + (at - shared->start) / CELL, size, write, SHARED);
            return SHARED;
        }
    Region& region = allocation_of(at, size);
    if (!region.cells) {
        region.cells = static_cast<Cell*>(mmap(0, region.cell_bytes(), PROT_READ | PROT_WRITE, LAZY, -1, 0));
        region.is_touched.resize((region.end - region.start) / PAGE + 1);
    }
    for (Size page = (at - region.start) / PAGE; region.start + page * PAGE < at + size; ++page)
        if (!region.is_touched[page]) region.is_touched[page] = true, touched.push_back({&region, page});
    check_order(region.cells + (at - region.start) / CELL, size, write, GLOBAL);
    return GLOBAL;
}

// Runs of bytes that the launch has read or written, as (start, end, whether written), for the checks between streams.
std::vector<Size> spans;

void collect_spans() {
    spans.clear();
    std::sort(touched.begin(), touched.end());
    for (const auto& [region, page] : touched) {
        region->is_touched[page] = false;
        const Size end = std::min<Size>((page + 1) * PAGE, region->end - region->start);
        for (Size offset = page * PAGE; offset < end; offset += CELL) {
            const Cell& cell = region->cells[offset / CELL];
            const Size at = Size(region->start) + offset, written = cell.written > launch_began;
            if (!written && cell.read <= launch_began) continue;
            const bool goes_on = !spans.empty() && spans.end()[-2] == at && spans.back() == written;
            if (!goes_on) spans.insert(spans.end(), {at, at, written});
            spans.end()[-2] = at + CELL;
        }
    }
    touched.clear();
}
