// The MLP's two epilogues, for `h = activation(a) * b`.
//
// The forward pass keeps `[a | h]` rather than `[a | b]`, so it writes one matrix less, and the backward pass need not
// write h again. Dividing h by the activation gives b back to within a rounding, as keeping b would.

enum Activation { silu, gelu_tanh, gelu };

// A smaller |a| is replaced by this, since b could not be recovered from h at a = 0. The change is far below rounding.
constexpr float SMALLEST = 0x1p-64f;

__device__ inline float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float sigmoid(float u) { return reciprocal(1 + fast_exp2(-1.4426950408889634f * u)); }

// Returns the activation, `a * gate(a)` for a gate between 0 and 1. `growth` gets its derivative divided by its value.
template <Activation ACTIVATION>
__device__ inline float activate(float a, float& growth) {
    a = fabsf(a) < SMALLEST ? SMALLEST : a;
    float gate;
    if (ACTIVATION == silu) {
        gate = sigmoid(a);
        growth = 1 - gate;
    } else if (ACTIVATION == gelu_tanh) {
        gate = sigmoid(1.5957691216057308f * a * (1 + 0.044715f * a * a));
        growth = (1 - gate) * 1.5957691216057308f * (1 + 0.134145f * a * a);
    } else {
        gate = 0.5f * (1 + erff(a * 0.7071067811865476f));
        growth = gate > 0 ? 0.3989422804014327f * fast_exp2(-0.7213475204444817f * a * a) * reciprocal(gate) : 0;
    }
    growth += reciprocal(a);
    return a * gate;
}

// The epilogue of `x @ [gate | up].T`: writes h or, if KEEP, `[a | h]`.
template <Activation ACTIVATION, bool KEEP>
struct Up {
    static constexpr int STRIPS = COLS / 64, SCRATCH_BYTES = 0;
    Vector* out;

    __device__ int prepare(const Operands&, const Tile&) const { return 0; }

    __device__ void finish(const Operands& o, const Tile& tile, int) const {
        int vectors = o.width / 8;
#pragma unroll
        for (int r = 0; r < 4; r++) {
            Vector* row = out + (u64)tile.row(r) * (vectors * (1 + KEEP)) + tile.column(0) / 8;
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                // Round a to bf16 first, since that is the value that the backward pass will see.
                Vector a = tile.rounded(r, strip), h;
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float values[2], growth;
#pragma unroll
                    for (int j = 0; j < 2; j++) {
                        float b = tile.value(r, (STRIPS + strip) * 4 + i, j);
                        values[j] = activate<ACTIVATION>(unpack(a.pairs[i], j), growth) * b;
                    }
                    h.pairs[i] = pack(values[0], values[1]);
                }
                bool inside = tile.row(r) < o.tokens && tile.column(strip) < o.width;
                if (KEEP) store(row + strip * 4, tile.gather(a), inside);
                store(row + KEEP * vectors + strip * 4, tile.gather(h), inside);
            }
        }
    }
};

// The epilogue of `grad @ down`: writes the gradient of `[a | b]`.
//
// A part is one strip of one of a thread's rows. Its a and h are prefetched into shared memory, AHEAD parts early.
// Registers would not do: a wait for one load into registers also waits for those issued later.
template <Activation ACTIVATION, int AHEAD>
struct DownBackward {
    static constexpr int STRIPS = COLS / 32, PARTS = 4 * STRIPS, SCRATCH_BYTES = AHEAD * 1024;
    const Vector* kept;
    Vector* out;

    __device__ static bool inside(const Operands& o, const Tile& tile, int part) {
        return tile.row(part / STRIPS) < o.tokens && tile.column(part % STRIPS) < o.width;
    }

    __device__ static u64 offset(const Operands& o, const Tile& tile, int part, int half) {
        return (2ull * tile.row(part / STRIPS) + half) * (o.width / 8) + tile.column(0) / 8 + part % STRIPS * 4;
    }

    __device__ static u32 slot(const Tile& tile, int part, int half) {
        return tile.staging + GATHER_BYTES + part % AHEAD * 1024 + half * 512 + threadIdx.x % 32 * 16;
    }

    __device__ void request(const Operands& o, const Tile& tile, int part) const {
        if (part < PARTS)
            for (int half = 0; half < 2; half++)
                asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;"
                             " @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                             :: "r"(slot(tile, part, half)), "l"(kept + offset(o, tile, part, half)),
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
            Vector grad = tile.gather(tile.rounded(part / STRIPS, part % STRIPS)), grad_a, grad_b;
            asm volatile("cp.async.wait_group %0;" :: "n"(AHEAD - 1));
            Vector a = load_shared(slot(tile, part, 0)), h = load_shared(slot(tile, part, 1));
            request(o, tile, part + AHEAD);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float to_a[2], to_b[2], growth;
#pragma unroll
                for (int j = 0; j < 2; j++) {
                    to_b[j] = unpack(grad.pairs[i], j) * activate<ACTIVATION>(unpack(a.pairs[i], j), growth);
                    to_a[j] = unpack(grad.pairs[i], j) * (unpack(h.pairs[i], j) * growth);
                }
                grad_a.pairs[i] = pack(to_a[0], to_a[1]);
                grad_b.pairs[i] = pack(to_b[0], to_b[1]);
            }
            store(out + offset(o, tile, part, 0), grad_a, inside(o, tile, part));
            store(out + offset(o, tile, part, 1), grad_b, inside(o, tile, part));
        }
    }
};
