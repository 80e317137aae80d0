// What the host and the kernels share. The host reads these declarations to build its NumPy types: one field a line.

// `stop` counts halves of steps: 2 n if the cost of step n was not finite, and 2 n + 1 if its update was not.
struct Status {
    Index stop;     // steps from here on change nothing
    int bad_input;  // whether an input, scaled and narrowed, was not finite
};

// Squares are summed in `real`, as most cards compute float32 32 or 64 times as fast as float64.
constexpr real SHRINK = 0x1p-80;

struct Squares {
    real plain;
    real shrunk;  // of the values times SHRINK, for when `plain` overflows
};

// What a step reports.
struct Total {
    double cost;     // the sum of weight * C_x
    double squares;  // the sum of W^2, if there is a penalty
    int failed;      // whether this step or an earlier one stopped training
    int bad_input;
};

// A graph freezes its kernels' arguments, so all that differs between two replays is in memory: a Step for each of its
// steps, an entry of Rows for each row, and one Route.
struct Step {
    real coefficients[32];
    real scale;
    real penalty;
    real clip;
    real y_scale;
    real y_shift;
    unsigned key;
    Index count;  // the steps before it in the network's life
    unsigned epoch;
    unsigned mask;  // of the epoch's order; 0 keeps the rows' own
    unsigned shift;
    int position;  // of the batch in that order
    int rows;      // of the whole batch
    Total total;
};

struct Rows {
    int* sources;  // each row's index in the data set
    int* labels;   // its class, or -1
    real* weights;
};

struct Route {
    const void* x;          // the data set's inputs
    const real* y;          // its targets, unless they are class indices
    const double* factors;  // of its scaling, if it has one, padded like a row
    real* outputs;          // null unless they are wanted
    real* by_input;         // dC/dx, likewise
    Step* table;            // the staged steps' own records, where their totals go
    int first;              // the first row's position in its batch, when that goes in chunks or is shared among ranks
};

// A data set on the device.
struct Source {
    const void* x;          // dense rows, or the values of a CSR matrix
    const Index* starts;    // CSR only
    const int* columns;     // CSR only
    const double* scaling;  // centre, then factor, each padded like a row
    const Index* labels;
    const real* weights;
    int item_size;  // of x: 1 is uint8, 2 float16, 4 float32 and 8 float64
    int rows;
    int n_in;
    int gathered;  // whether it holds just the rows to be staged, in their order
};

// Where a graph finds its batches.
struct Staging {
    operand* x;   // for each batch, `stride` apart: (capacity, ld)
    Rows staged;  // for each batch: (capacity)
    Step* steps;
    Route* route;
    Index stride;
    int capacity;
    int ld;
};

struct Batch {
    const Step* step;
    Rows staged;
    const Route* route;
    double* costs;     // partial sums of weight * C_x
    Squares* squares;  // partial sums of W^2
    Status* status;
    int rows;
};

// Widths are padded with zeros to `ld`, a multiple of 16. For the last layer, `a` holds z as `real`.
struct Layer {
    const real* w;  // (ld, ld_in)
    const real* b;
    const operand* a_in;  // (rows, ld_in)
    operand* a;           // (rows, ld)
    operand* kept;        // what the slope comes from: `a` itself, or f'(z)
    operand* delta;
    const operand* skip;  // what is added to z on the way forward, or to the carried delta on the way back
    int n;
    int ld;
    int ld_in;
    int index;  // among the activations, from 0
    unsigned threshold;
    real dropout_scale;
};

struct Layers {
    Layer at[8];
};

struct ManyLayers {
    Layer at[16];
};

// What a row operation reads and writes, besides its Layer's arrays.
struct RowOperation {
    const operand* a_in;     // (rows, ld)
    const operand* above;    // the gradient by its value
    const real* parameters;  // vectors that lie `stride` apart
    operand* terms[8];       // each (rows, ld)
    Index stride;
};

// A weight matrix, or a vector as a matrix of one row, with where its gradient comes from:
// the matmul left^T right, or the sum of `parts` arrays that lie `stride` apart at `right`.
struct ParameterArray {
    const real* left;
    const real* right;
    Index offset;  // in the flat parameters
    Index stride;  // between the rows of `left`, or between parts
    int parts;
    int rows;
    int columns;
    int ld;
    int slot;  // its first entry among the partial sums
    int penalised;
    int rounded;  // whether `right` is a single part that holds operands
};

struct Matrices {
    int starts[17];  // the first block of each matrix, and then the number of blocks
    ParameterArray at[16];
};

struct DeviceState {
    real* slots;  // the parameters, then the moments, `size` apart
    real* gradient;
    operand* rounded;  // the parameters in bf16, if the plan keeps them
    Squares* norms;    // partial sums of the squared gradient
    Index size;
    int n_norms;     // 0 unless the gradient is to be clipped
    int accumulate;  // whether to add to `gradient`
};
