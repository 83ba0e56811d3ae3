// A persistent bf16 matmul for Hopper whose epilogue overlaps the next tile's multiplications.
//
// One warp feeds a ring of shared-memory stages. Two warpgroups take turns on the tensor cores, a whole tile each, so
// one finishes its tile while the other multiplies. The two blocks of a cluster work on the same columns, and each
// loads half of the weight's tile for both. Clusters draw their tiles from a counter, so one that starts late, because
// a collective holds its SMs, delays no other.
//
// `Matmul` in hopper.py defines COLS, SHARED_BYTES, STREAMS, WEIGHT_TRANSPOSED, PAIRED_WEIGHTS and `multiply`. An
// epilogue is a struct of arguments with `prepare`, which runs before a tile's multiplications, `finish`, which runs
// after them, and the SCRATCH_BYTES of shared memory that it needs for each warp.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int ROWS = 128, DEPTH = 64;
constexpr int X_BYTES = ROWS * DEPTH * 2, WEIGHT_BYTES = COLS * DEPTH * 2, STAGE_BYTES = X_BYTES + WEIGHT_BYTES;
constexpr int RING_BARRIER_BYTES = 128, SLOTS = 8, BARRIER_BYTES = RING_BARRIER_BYTES + SLOTS * 16;
constexpr int GATHER_BYTES = 512, CONSUMER_WARPS = 8;
constexpr int TILE_WIDTH = PAIRED_WEIGHTS ? COLS / 2 : COLS;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

struct Operands {
    TensorMap x, weights[2];
    int tokens, width, depth;
    // The launch does nothing if this points to 0.
    const int* wanted;
    // The counter of tiles, or if that is null, which of the streams' counters to use.
    u32* counter;
    int stream;
};

// A counter holds 0 before a launch, and again after it.
__device__ u32 counters[STREAMS];

__device__ inline u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float unpack(u32 pair, int index) { return __uint_as_float(index ? pair & 0xffff0000 : pair << 16); }

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Eight adjacent bf16 values.
struct alignas(16) Vector {
    u32 pairs[4];
};

__device__ inline Vector load_shared(u32 place) {
    Vector v;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.pairs[0]), "=r"(v.pairs[1]), "=r"(v.pairs[2]), "=r"(v.pairs[3])
                 : "r"(place));
    return v;
}

// One thread's share of a finished tile: four rows, and two adjacent columns out of every 8 (an octet).
struct Tile {
    float sums[2][COLS / 2];
    int top, left;
    // This warp's shared memory: GATHER_BYTES, then the epilogue's scratch.
    u32 staging;

    __device__ int row(int r) const {
        return top + r / 2 * 64 + threadIdx.x / 32 % 4 * 16 + r % 2 * 8 + threadIdx.x % 32 / 4;
    }

    __device__ float value(int r, int octet, int index) const { return sums[r / 2][octet * 4 + r % 2 * 2 + index]; }

    // The first column of the vector that `gather` gives this thread for a strip of 32 columns.
    __device__ int column(int strip) const { return left + strip * 32 + threadIdx.x % 4 * 8; }

    __device__ Vector rounded(int r, int strip) const {
        Vector spread;
#pragma unroll
        for (int i = 0; i < 4; i++) spread.pairs[i] = pack(value(r, strip * 4 + i, 0), value(r, strip * 4 + i, 1));
        return spread;
    }

    // Exchange a strip's pairs among the four threads of a row, so that each can store 16 bytes at once.
    __device__ Vector gather(Vector v) const {
        // The rotation keeps both accesses free of bank conflicts.
        auto place = [&](int row, int octet) { return staging + octet * 128 + (row + 2 * octet) % 8 * 16; };
        int lane = threadIdx.x % 32;
        __syncwarp();
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :: "r"(place(lane % 8, lane / 8)),
                        "r"(v.pairs[0]), "r"(v.pairs[1]), "r"(v.pairs[2]), "r"(v.pairs[3]));
        __syncwarp();
        return load_shared(place(lane / 4, lane % 4));
    }
};

// A predicated store rather than a branch, so that an epilogue stays one basic block for the instruction scheduler.
__device__ inline void store(Vector* place, Vector v, bool inside) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
                 :: "l"(place), "r"(v.pairs[0]), "r"(v.pairs[1]), "r"(v.pairs[2]), "r"(v.pairs[3]), "r"((int)inside));
}

__device__ inline void wait(u32 barrier, int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra again; }"
                 :: "r"(barrier), "r"(parity)
                 : "memory");
}

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

__device__ inline void load_box(u32 place, const TensorMap& map, int column, int row, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 :: "r"(place), "l"(&map), "r"(column), "r"(row), "r"(barrier)
                 : "memory");
}

__device__ inline void load_box_for_both(u32 place, const TensorMap& map, int column, int row, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;" :: "r"(place),
                 "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"((unsigned short)3)
                 : "memory");
}

// The wgmma descriptor of a shared-memory matrix with 128-byte swizzled rows: 8 rows take 1024 bytes, and 64 take 8192.
__device__ inline u64 describe(u32 place) { return (place & 0x3ffff) >> 4 | 512ull << 16 | 64ull << 32 | 1ull << 62; }

// The ring of pipeline stages. Each has a barrier that says it is full, and one that says both blocks have read it.
template <typename Epilogue>
struct Ring {
    static constexpr int WARP_BYTES = GATHER_BYTES + Epilogue::SCRATCH_BYTES;
    static constexpr int STAGES = (SHARED_BYTES - BARRIER_BYTES - CONSUMER_WARPS * WARP_BYTES) / STAGE_BYTES;
    // A slot is written again only after its tile's first stage has been read.
    static_assert(STAGES + 2 <= SLOTS);
    u32 base;
    int stage, parity;

    __device__ Ring(u32 base, int steps) : base(base), stage(steps % STAGES), parity(steps / STAGES % 2) {}
    __device__ u32 x() const { return base + stage * STAGE_BYTES; }
    __device__ u32 weight() const { return x() + X_BYTES; }
    __device__ u32 full() const { return base + STAGES * STAGE_BYTES + stage * 16; }
    __device__ u32 empty() const { return full() + 8; }
    __device__ u32 slots() const { return base + STAGES * STAGE_BYTES + RING_BARRIER_BYTES; }
    __device__ u32 staging() const {
        return base + STAGES * STAGE_BYTES + BARRIER_BYTES + threadIdx.x / 32 * WARP_BYTES;
    }
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Which tile a cluster takes at each turn. Its first block draws the tile's number, and posts it in a slot of both.
struct Schedule {
    // Walking down bands of rows lets concurrent clusters share operands in L2.
    static constexpr int BAND = 8;
    int down, across, steps, total;
    // Each slot has a barrier, and then the number.
    u32 slots;

    __device__ Schedule(const Operands& o, u32 slots) : slots(slots) {
        down = (o.tokens + 2 * ROWS - 1) / (2 * ROWS), across = (o.width + TILE_WIDTH - 1) / TILE_WIDTH;
        steps = (o.depth + DEPTH - 1) / DEPTH;
        total = o.wanted && !*o.wanted ? 0 : down * across;
    }

    // Each cluster draws one number past the end, and the last of those returns the counter to 0.
    __device__ int draw(const Operands& o) const {
        int index;
        asm volatile("atom.relaxed.gpu.inc.u32 %0, [%1], %2;"
                     : "=r"(index)
                     : "l"(o.counter ? o.counter : counters + o.stream), "r"(total + gridDim.x / 2 - 1));
        return index;
    }

    __device__ u32 slot(int turn) const { return slots + turn % SLOTS * 16; }

    __device__ void post(int turn, int index) const {
        for (int block = 0; block < 2; block++)
            asm volatile("{ .reg .b32 slot; mapa.shared::cluster.u32 slot, %0, %1;"
                         " mbarrier.arrive.expect_tx.shared::cluster.b64 _, [slot], 4;"
                         " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [slot + 8], %2, [slot]; }"
                         :: "r"(slot(turn)), "r"(block), "r"(index) : "memory");
    }

    __device__ int read(int turn) const {
        int index;
        wait(slot(turn), turn / SLOTS % 2);
        asm volatile("ld.shared.u32 %0, [%1 + 8];" : "=r"(index) : "r"(slot(turn)) : "memory");
        return index;
    }

    __device__ void locate(int index, int& top, int& left) const {
        int band_top = index / (BAND * across) * BAND, within = index % (BAND * across);
        int height = min(down - band_top, BAND);
        top = ((band_top + within % height) * 2 + blockIdx.x % 2) * ROWS;
        left = within / height * TILE_WIDTH;
    }
};

// `drawn` is the first block's first number. The end is posted twice, as `total` and `total + 1`: once for each group.
template <typename Epilogue>
__device__ inline void feed(const Operands& o, const Schedule& schedule, Ring<Epilogue> ring, int drawn) {
    int half = blockIdx.x % 2, top, left;
    for (int turn = 0;; turn++) {
        int index = half ? schedule.read(turn) : min(drawn, schedule.total);
        if (!half) {
            schedule.post(turn, index);
            // The answer arrives while this tile loads.
            if (index < schedule.total) drawn = schedule.draw(o);
            else schedule.post(turn + 1, index + 1);
        }
        if (index == schedule.total) return;
        schedule.locate(index, top, left);
        for (int first = 0; first < o.depth; first += DEPTH, ring.advance()) {
            wait(ring.empty(), ring.parity ^ 1);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                         :: "r"(ring.full()), "n"(STAGE_BYTES) : "memory");
            load_box(ring.x(), o.x, first, top, ring.full());
            if (WEIGHT_TRANSPOSED) {
                for (int box = 0; box < COLS / 64; box++)
                    load_box_for_both(ring.weight() + box * 8192 + half * 4096, o.weights[0],
                                      left + box * 64, first + half * 32, ring.full());
            } else {
                int row = PAIRED_WEIGHTS ? left : left + half * COLS / 2;
                load_box_for_both(ring.weight() + half * WEIGHT_BYTES / 2, o.weights[half], first, row, ring.full());
            }
        }
    }
}

__device__ inline void release(u32 empty) {
    asm volatile("{ .reg .pred p; .reg .b32 remote; setp.lt.u32 p, %1, 2; @p mapa.shared::cluster.u32 remote, %0, %1;"
                 " @p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" :: "r"(empty),
                 "r"(threadIdx.x % 32)
                 : "memory");
}

// Keeps the compiler from moving uses of the sums across the asynchronous multiplications.
__device__ inline void pin(Tile& tile) {
#pragma unroll
    for (int i = 0; i < COLS; i++) asm volatile("" : "+f"(tile.sums[i % 2][i / 2]):: "memory");
}

template <typename Epilogue>
__device__ inline void multiply_stage(Tile& tile, const Ring<Epilogue>& ring) {
    wait(ring.full(), ring.parity);
    u64 x = describe(ring.x()), weight = describe(ring.weight());
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < DEPTH / 16; k++)
#pragma unroll
        for (int m = 0; m < 2; m++)
            multiply(tile.sums[m], x + m * 512 + k * 2, weight + k * (WEIGHT_TRANSPOSED ? 128 : 2));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <typename Epilogue>
__device__ inline void consume(const Operands& o, const Epilogue& epilogue, Schedule schedule, u32 base, int group) {
    for (int turn = group;; turn += 2) {
        int index = __shfl_sync(~0u, schedule.read(turn), 0);
        if (index >= schedule.total) {
            // The other group hands over after its last tile too.
            if (turn && index == schedule.total) asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory");
            return;
        }
        Ring<Epilogue> ring(base, turn * schedule.steps);
        Tile tile = {};
        schedule.locate(index, tile.top, tile.left);
        tile.staging = ring.staging();
        auto prepared = epilogue.prepare(o, tile);
        pin(tile);
        if (turn) asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory");
        multiply_stage(tile, ring);
#pragma unroll 1
        for (int step = 1; step < schedule.steps; step++) {
            u32 previous = ring.empty();
            ring.advance();
            multiply_stage(tile, ring);
            asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
            release(previous);
        }
        asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory");
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin(tile);
        release(ring.empty());
        epilogue.finish(o, tile, prepared);
    }
}

template <typename Epilogue>
__device__ inline void run_matmul(const Operands& o, const Epilogue& epilogue) {
    extern __shared__ __align__(1024) char shared[];
    u32 base = __cvta_generic_to_shared(shared);
    if (threadIdx.x < Ring<Epilogue>::STAGES) {
        Ring<Epilogue> ring(base, threadIdx.x);
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%1], 8;"
                     " fence.mbarrier_init.release.cluster;" :: "r"(ring.full()),
                     "r"(ring.empty())
                     : "memory");
    }
    Schedule schedule(o, Ring<Epilogue>(base, 0).slots());
    if (threadIdx.x < SLOTS)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                     :: "r"(schedule.slot(threadIdx.x)) : "memory");
    int drawn = threadIdx.x == 256 && blockIdx.x % 2 == 0 ? schedule.draw(o) : 0;
    sync_cluster();
    int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 256) feed(o, schedule, Ring<Epilogue>(base, 0), drawn);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(o, epilogue, schedule, base, group);
    }
    // Do not exit while the cluster's other block may still signal this one's barriers.
    sync_cluster();
}

#define MATMUL_KERNEL(Epilogue) \
    extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) \
    matmul(const __grid_constant__ Operands operands, const __grid_constant__ Epilogue epilogue) { \
        run_matmul(operands, epilogue); \
    }
