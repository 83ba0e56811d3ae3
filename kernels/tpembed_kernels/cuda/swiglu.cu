// The MLP's two epilogues.

enum Activation { silu, gelu_tanh, gelu };

__device__ inline float sigmoid(float u) {
    float gate = 1 + fast_exp2(-1.4426950408889634f * u);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(gate));
    return gate;
}

// The activation, and its slope. Each is `a * gate(a)` for a gate between 0 and 1.
template <Activation ACTIVATION>
__device__ inline float activate(float a, float& slope) {
    float gate, gate_slope;
    if (ACTIVATION == silu) {
        gate = sigmoid(a);
        gate_slope = gate - gate * gate;
    } else if (ACTIVATION == gelu_tanh) {
        gate = sigmoid(1.5957691216057308f * a * (1 + 0.044715f * a * a));
        gate_slope = (gate - gate * gate) * 1.5957691216057308f * (1 + 0.134145f * a * a);
    } else {
        gate = 0.5f * (1 + erff(a * 0.7071067811865476f));
        gate_slope = 0.3989422804014327f * fast_exp2(-0.7213475204444817f * a * a);
    }
    slope = gate + a * gate_slope;
    return a * gate;
}

// After `x @ [gate | up].T`: the activation's result and, if KEEP, the pre-activations.
template <Activation ACTIVATION, bool KEEP>
struct Up {
    static constexpr int SCRATCH_BYTES = 0;
    Vector *both, *hidden;

    __device__ int prepare(const Operands&, const Tile&) const { return 0; }

    __device__ void finish(const Operands& o, const Tile& tile, int) const {
        constexpr int STRIPS = COLS / 64;
        int vectors = o.width / 8;
#pragma unroll
        for (int r = 0; r < 4; r++) {
            u64 start = (u64)tile.row(r) * vectors;
            Vector *a_row = both + 2 * start + tile.column(0) / 8, *hidden_row = hidden + start + tile.column(0) / 8;
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                bool inside = tile.row(r) < o.tokens && tile.column(strip) < o.width;
                // Rounded first, as the backward pass will see them.
                Vector a = tile.rounded(r, strip), b = tile.rounded(r, STRIPS + strip), result;
                if (KEEP) {
                    a = tile.gather(a), b = tile.gather(b);
                    store(a_row + strip * 4, a, inside);
                    store(a_row + vectors + strip * 4, b, inside);
                }
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float slope, low = activate<ACTIVATION>(unpack(a.pairs[i], 0), slope), high = activate<ACTIVATION>(unpack(a.pairs[i], 1), slope);
                    result.pairs[i] = pack(low * unpack(b.pairs[i], 0), high * unpack(b.pairs[i], 1));
                }
                store(hidden_row + strip * 4, KEEP ? result : tile.gather(result), inside);
            }
        }
    }
};

// After `grad @ down`: the pre-activations' gradient, and the activation's result again.
//
// A part is one strip of one of a thread's rows. Its pre-activations travel through shared memory, AHEAD parts early:
// a wait for loads into registers would also wait for those that were issued later.
template <Activation ACTIVATION, int AHEAD = 7>
struct DownBackward {
    static constexpr int STRIPS = COLS / 32, PARTS = 4 * STRIPS, SCRATCH_BYTES = AHEAD * 1024;
    const Vector* both;
    Vector *grad_both, *hidden;

    __device__ static bool inside(const Operands& o, const Tile& tile, int part) {
        return tile.row(part / STRIPS) < o.tokens && tile.column(part % STRIPS) < o.width;
    }

    // In vectors, within rows that hold this many matrices side by side.
    __device__ static u64 offset(const Operands& o, const Tile& tile, int part, int matrices) {
        return (u64)tile.row(part / STRIPS) * (o.width / 8 * matrices) + tile.column(0) / 8 + part % STRIPS * 4;
    }

    __device__ static u32 slot(const Tile& tile, int part, int half) {
        return tile.staging + GATHER_BYTES + part % AHEAD * 1024 + half * 512 + threadIdx.x % 32 * 16;
    }

    __device__ void request(const Operands& o, const Tile& tile, int part) const {
        if (part < PARTS)
            for (int half = 0; half < 2; half++)
                asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                             ::"r"(slot(tile, part, half)), "l"(both + offset(o, tile, part, 2) + half * (o.width / 8)),
                             "r"((int)inside(o, tile, part)));
        asm volatile("cp.async.commit_group;");
    }

    __device__ int prepare(const Operands& o, const Tile& tile) const {
#pragma unroll
        for (int part = 0; part < AHEAD; part++) request(o, tile, part);
        return 0;
    }

    __device__ void finish(const Operands& o, const Tile& tile, int) const {
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1));
            Vector a = load_shared(slot(tile, part, 0)), b = load_shared(slot(tile, part, 1));
            Vector grad = tile.gather(tile.rounded(part / STRIPS, part % STRIPS)), grad_a, grad_b, result;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float to_a[2], to_b[2], values[2];
#pragma unroll
                for (int j = 0; j < 2; j++) {
                    float g = unpack(grad.pairs[i], j), up = unpack(b.pairs[i], j), slope;
                    float activated = activate<ACTIVATION>(unpack(a.pairs[i], j), slope);
                    to_a[j] = g * up * slope, to_b[j] = g * activated, values[j] = activated * up;
                }
                grad_a.pairs[i] = pack(to_a[0], to_a[1]);
                grad_b.pairs[i] = pack(to_b[0], to_b[1]);
                result.pairs[i] = pack(values[0], values[1]);
            }
            request(o, tile, part + AHEAD);
            store(grad_both + offset(o, tile, part, 2), grad_a, inside(o, tile, part));
            store(grad_both + offset(o, tile, part, 2) + o.width / 8, grad_b, inside(o, tile, part));
            store(hidden + offset(o, tile, part, 1), result, inside(o, tile, part));
        }
    }
};
