// How every backward stage ends, for N units of a row: delta = (carried + skip) * f'(z).
// Without SKIP nothing is added, and without SLOPE the Unit is the identity.

// The operands are fetched apart, so that their loads can be on their way during other work.
template <int N>
struct Hadamard {
    Pack<real, N> skip, kept;

    static DEVICE Hadamard fetch(const Layer& layer, Index at) {
        Hadamard operands = {};
        if constexpr (SKIP) operands.skip = load<N>(layer.skip + at);
        if constexpr (SLOPE) operands.kept = load<N>(layer.kept + at);
        return operands;
    }

    DEVICE Pack<real, N> delta(const Layer& layer, int column, Pack<real, N> carried) const {
        if constexpr (SKIP) carried += skip;
        return times_slope<Unit>(layer, column, carried, kept);
    }
};
