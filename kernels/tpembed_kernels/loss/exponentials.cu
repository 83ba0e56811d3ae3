// The head's epilogue: `exp(logit - reference)`, with its row sums and row maxima.
//
// With SUMMARIZE, three more matrices follow `maxima`: the first column that has the maximum, the sum of the
// exponentials times their logits, and the sum of the logits, which alone includes the label's.

template <bool SCALED, bool CAPPED, bool KEEP, bool SUMMARIZE = false>
struct Exponentials {
    static constexpr int SCRATCH_BYTES = 0;
    Vector* out;
    const long long* columns;
    const float* reference;
    float *sums, *maxima;
    int out_stride;
    float scale, softcap;

    struct Rows {
        int label[4];
        float reference[4];
    };

    // Loaded before the multiplications, so that the epilogue does not wait for them.
    __device__ Rows prepare(const Operands& o, const Tile& tile) const {
        Rows rows;
#pragma unroll
        for (int r = 0; r < 4; r++) {
            int token = min(tile.row(r), o.tokens - 1);
            rows.label[r] = columns[token], rows.reference[r] = reference[token];
        }
        return rows;
    }

    // The scale and soft cap. Must match `transform_logits` in logit_transform.py, which computes the label's logit.
    __device__ float transform(float raw, float& slope) const {
        slope = SCALED ? scale : 1;
        if (!CAPPED) return raw * slope;
        float u = raw * (scale / softcap), square = u * u;
        float series = u * (1 - square * (1.f / 3 - square * (2.f / 15)));
        float tanh = fabsf(u) < 0.02f ? series : __fdividef(2, 1 + fast_exp2(-2.8853900817779268f * u)) - 1;
        slope *= 1 - tanh * tanh;
        return tanh * softcap;
    }

    __device__ void finish(const Operands& o, const Tile& tile, const Rows& rows) const {
        constexpr float LOG2_E = 1.4426950408889634f;
        const float NOTHING = __uint_as_float(0xff800000);
        int first = tile.left + threadIdx.x % 4 * 2, end = o.width - first;
#pragma unroll
        for (int r = 0; r < 4; r++) {
            int token = tile.row(r), label = rows.label[r] - first;
            float sum = 0, largest = NOTHING, shift = -rows.reference[r] * LOG2_E;
            float moment = 0, total = 0;
            int best = 0;
            Vector* row = out + (u64)token * (out_stride / 8) + tile.column(0) / 8;
#pragma unroll
            for (int strip = 0; strip < COLS / 32; strip++) {
                Vector spread;
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float stored[2];
#pragma unroll
                    for (int j = 0; j < 2; j++) {
                        int octet = strip * 4 + i, column = octet * 8 + j;
                        float slope, logit = transform(tile.value(r, octet, j), slope);
                        // Beyond the last column the weight reads as zeros, and so does this.
                        float unmasked = logit;
                        logit = column < end && column != label ? logit : NOTHING;
                        float value = fast_exp2(fmaf(logit, LOG2_E, shift));
                        if (SUMMARIZE) {
                            moment = fmaf(value, unmasked, moment), total += unmasked;
                            best = logit > largest ? column : best;
                        }
                        sum += value, largest = fmaxf(largest, logit), stored[j] = value * slope;
                    }
                    spread.pairs[i] = pack(stored[0], stored[1]);
                }
                if (KEEP) store(row + strip * 4, tile.gather(spread), token < o.tokens && tile.column(strip) < o.width);
            }
            best += first;
#pragma unroll
            for (int distance = 1; distance < 4; distance *= 2) {
                if (SUMMARIZE) {
                    float rival = __shfl_xor_sync(~0u, largest, distance);
                    int place = __shfl_xor_sync(~0u, best, distance);
                    best = (rival > largest) | ((rival == largest) & (place < best)) ? place : best;
                    moment += __shfl_xor_sync(~0u, moment, distance), total += __shfl_xor_sync(~0u, total, distance);
                }
                sum += __shfl_xor_sync(~0u, sum, distance);
                largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
            }
            if (threadIdx.x % 4 == 0 && token < o.tokens) {
                u64 partial = (u64)(tile.left / COLS) * o.tokens + token;
                sums[partial] = sum, maxima[partial] = largest;
                if (SUMMARIZE) {
                    u64 size = (u64)((o.width + COLS - 1) / COLS) * o.tokens;
                    maxima[partial + size] = best;
                    maxima[partial + 2 * size] = moment, maxima[partial + 3 * size] = total;
                }
            }
        }
    }
};
