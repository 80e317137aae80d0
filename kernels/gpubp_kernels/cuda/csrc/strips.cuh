// Element-wise work on a (rows, ld) array, 16 bytes per access. A block of 256 threads is `across` threads wide;
// blockIdx.x picks its columns, and the blocks along y share out the rows.

constexpr int AHEAD = 4;  // rows that a thread loads before it uses the first

struct Strip {
    int column, row, down;

    DEVICE Strip(int across) {
        column = (blockIdx.x * across + threadIdx.x % across) * WIDE;
        row = blockIdx.y * (256 / across) + threadIdx.x / across, down = gridDim.y * (256 / across);
    }
};
