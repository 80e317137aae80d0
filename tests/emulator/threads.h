// A block's threads as fibres. Each runs until it needs others: at a barrier, or at an instruction of the whole warp.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

constexpr int MAX_THREADS = 1024, WARP = 32;
constexpr Size STACK_BYTES = 128 << 10;

enum Position { RUNNING, AT_MEETING, AT_BARRIER, DONE };

struct Fibre {
    jmp_buf start, resume;
    bool made, started;
    Position position;
    Meeting meeting;
    unsigned meetings;
    unsigned short lap;  // counts its warp's own barriers
};

Fibre fibres[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
Offer offers[2][WARP];  // in turns, as a lane may reach its next meeting before the others have left this one
jmp_buf scheduler;

void (*kernel)(void**);
void** arguments;
Coordinates grid, block;
unsigned n_threads, thread;
unsigned phase;  // counts blocks and barriers: accesses in different phases of a block are ordered
char fault[300];

[[noreturn]] void fail(const char* format, ...) {
    const int n = snprintf(fault, sizeof fault, "block (%u, %u), thread %u: ", block.x, block.y, thread);
    va_list values;
    va_start(values, format);
    vsnprintf(fault + n, sizeof fault - n, format, values);
    va_end(values);
    _longjmp(scheduler, 1);
}

void wait_at(Position position) {
    Fibre& self = fibres[thread];
    self.position = position;
    if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

// Contexts only give each fibre its stack. Switching is by _longjmp, which makes no system call.
void fibre_main() {
    _setjmp(fibres[thread].start);
    kernel(arguments);
    fibres[thread].position = DONE;
    _longjmp(scheduler, 1);
}

void advance() {
    if (_setjmp(scheduler)) return;
    Fibre& fibre = fibres[thread];
    if (fibre.started) _longjmp(fibre.resume, 1);
    fibre.started = true;
    if (fibre.made) _longjmp(fibre.start, 1);
    fibre.made = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, fibre_main, 0);
    setcontext(&context);
}

// Wait for the whole warp, and return each lane's offer.
const Offer* meet(Meeting meeting, const Offer& offer) {
    Fibre& self = fibres[thread];
    Offer* const all = offers[self.meetings++ % 2];
    all[thread % WARP] = offer;
    self.meeting = meeting;
    wait_at(AT_MEETING);
    return all;
}

// Run a warp to its next barrier, or to its end.
bool run_warp(unsigned first) {
    const unsigned end = first + WARP < n_threads ? first + WARP : n_threads;
    for (;;) {
        unsigned met = 0;
        for (thread = first; thread < end; ++thread) {
            advance();
            if (*fault) return false;
            met += fibres[thread].position == AT_MEETING && fibres[thread].meeting == fibres[first].meeting;
        }
        bool waiting = false;
        for (unsigned lane = first; lane < end; ++lane) waiting |= fibres[lane].position == AT_MEETING;
        if (!waiting) return true;
        if (met != WARP) {
            snprintf(fault, sizeof fault, "warp %u: only some lanes reach an instruction that needs all", first / WARP);
            return false;
        }
    }
}

bool run_block(void (*after_warp)()) {
    for (unsigned i = 0; i < n_threads; ++i) fibres[i].started = false, fibres[i].meetings = fibres[i].lap = 0;
    for (;;) {
        ++phase;
        for (unsigned first = 0; first < n_threads; first += WARP) {
            if (!run_warp(first)) return false;
            after_warp();
        }
        unsigned done = 0;
        for (unsigned i = 0; i < n_threads; ++i) done += fibres[i].position == DONE;
        if (done == n_threads) return true;
        if (done) {
            snprintf(fault, sizeof fault, "%u threads have left while the others wait at a barrier", done);
            return false;
        }
    }
}
