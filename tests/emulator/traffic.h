// Bank conflicts and coalescing. The nth access of each lane from one place in the code counts as one instruction.
#include <set>

struct Traffic {
    Size least_wavefronts, wavefronts;  // passes through shared memory's 32 banks
    Size bytes_used, bytes_moved;       // in global memory, which moves in sectors of 32 bytes
};

struct Instruction {
    Space space;
    Size width;
    Size addresses[WARP];  // 0 for a lane that takes no part
};

struct Site {
    std::vector<Instruction> instructions;
    unsigned count[WARP];
};

Traffic* traffic;  // null unless it is being counted
std::map<std::pair<const void*, Space>, Site> sites;

void note_access(const void* caller, const void* address, Size size, Size width, Space space) {
    if (!traffic || space == PRIVATE) return;
    if (space == GLOBAL) width = size;  // the halves of a wider access share their sectors in L1
    Site& site = sites[{caller, space}];
    for (Size offset = 0; offset < size; offset += width) {
        const unsigned n = site.count[thread % WARP]++;
        if (n == site.instructions.size()) site.instructions.push_back({space, width, {}});
        site.instructions[n].addresses[thread % WARP] = Size(address) + offset;
    }
}

// Wide accesses go half or a quarter of a warp at a time. Different words in one bank take turns.
void count_wavefronts(const Instruction& instruction) {
    const Size width = std::max<Size>(instruction.width, 4), lanes = 128 / width;
    for (Size first = 0; first < WARP; first += lanes) {
        std::set<Size> words;
        for (Size lane = first; lane < first + lanes; ++lane)
            for (Size byte = 0; instruction.addresses[lane] && byte < width; byte += 4)
                words.insert((instruction.addresses[lane] + byte) / 4);
        Size in_bank[32] = {};
        for (Size word : words) ++in_bank[word % 32];
        traffic->least_wavefronts += !words.empty();
        traffic->wavefronts += *std::max_element(in_bank, in_bank + 32);
    }
}

// No instruction can move less than a sector, so up to one counts as fully used.
void count_sectors(const Instruction& instruction) {
    std::set<Size> distinct, sectors;
    for (Size address : instruction.addresses)
        if (address) distinct.insert(address), sectors.insert({address / 32, (address + instruction.width - 1) / 32});
    traffic->bytes_used += (distinct.size() * instruction.width + 31) / 32 * 32;
    traffic->bytes_moved += sectors.size() * 32;
}

void count_warp() {
    for (const auto& [place, site] : sites)
        for (const Instruction& instruction : site.instructions)
            instruction.space == SHARED ? count_wavefronts(instruction) : count_sectors(instruction);
    sites.clear();
}
