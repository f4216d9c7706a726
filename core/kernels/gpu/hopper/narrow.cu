// The narrow matmul, for Hopper: a few rows by a small matrix, or a tile of pairs by their expert. It adds the products
// that the Triton kernels add, in the same order.
//
// A program takes some strips of one part of the matrix, and has a warp for each segment of each strip. It holds its
// rows in shared memory, whole if they fit. So a warp waits for nothing but its own ring of weights, and the segments
// meet without another launch.
//
// The launcher defines STAGES (the slots of a ring), TABLE_BYTES (the most that a part needs) and ROWS (1, 8 or 16).

struct Job {
    Part parts[4];
    const char* x;
    const float* row_scales;
    const int *chosen, *lists, *tiles;  // the router's, if the weights are experts
    const float *expert_scales, *residual;
    float* out;
    long long residual_stride, out_stride;
    int rows, fan;  // of the round; and the pairs that read each row of the input
    int steps, segment_steps, segments;
    int warps;  // that take part. One more may be launched, only to let the next kernel start
    int input_bytes, ring_bytes;  // of shared memory, for the rows and for each warp
    int early, routed;  // the kernel before this one did not write the input, or the router's lists
};

constexpr int EIGHTS = (ROWS + 7) / 8, STEP_BYTES = 256, PADDING = 16;  // which puts each row in other banks
constexpr int PAIRS = 64, SCALES = 128, GRID = 256, INPUTS = GRID + TABLE_BYTES;

// What a warp needs to know of its program's work.
struct Work {
    const Job& job;
    const Part& part;
    Shared memory;  // which starts with the barrier that says that the inputs are there
    int warp, strip, segment;
    bool real;  // or its strip would lie past the matrix
    int expert, rows;
    int held, row_bytes;  // the steps of each row that are in shared memory at a time, and their room

    INLINE Shared ring() const { return memory + INPUTS + job.input_bytes + warp * job.ring_bytes; }
};

// By the first warp, whose lanes each have the row of the input that a pair reads.
INLINE void fetch_inputs(const Work& work, int row, int first) {
    const Job& job = work.job;
    int bytes = STEP_BYTES * min(work.held, job.steps - first);
    Shared to = work.memory + INPUTS + lane() * work.row_bytes;
    __syncwarp();
    if (lane() == 0) arrive_and_expect(work.memory, work.rows * bytes);
    __syncwarp();
    if (lane() < work.rows) copy_bytes(to, job.x + (Wide(row) * job.steps + first) * STEP_BYTES, bytes, work.memory);
    __syncwarp();
}

// One strip over one segment, with the weights that were fetched ahead.
template <class Format>
struct Stream {
    Format reader;
    Shared ring, end, slot, spare;
    Wide policy;
    int step, last;

    INLINE void fetch(int ahead) { reader.fetch(spare, {policy, step + ahead < last}), commit_copies(); }

    INLINE void start(const Work& work) {
        const Job& job = work.job;
        step = work.segment * job.segment_steps, last = work.real ? min(step + job.segment_steps, job.steps) : 0;
        int tile = work.expert * ((work.part.outputs + 63) / 64) + work.strip / 4;
        reader.start({work.part.planes, tile * job.steps + step, work.strip % 4 * 16, work.memory + GRID});
        slot = spare = ring = opaque(work.ring()), end = ring + STAGES * Format::SLOT, policy = read_once_policy();
#pragma unroll 1
        for (int ahead = 0; ahead < STAGES - 1; ahead++) {
            if (step + ahead < last) fetch(ahead), spare = opaque(spare + Format::SLOT);
            else commit_copies();
        }
    }

    // Rows past the last are that one again.
    template <int COUNT>
    INLINE void multiply(const Work& work, int first, float* sums) {
        Shared inputs[COUNT];
#pragma unroll
        for (int eight = 0; eight < COUNT; eight++) {
            Shared row = work.memory + INPUTS + min(8 * eight + lane() % 8, work.rows - 1) * work.row_bytes;
            inputs[eight] = opaque(row + lane() / 8 * 16 - first * STEP_BYTES);
        }
#pragma unroll 1
        for (int stop = min(last, first + work.held); step < stop; step++) {
            await_copies<STAGES - 2>();
            __syncwarp();
            reader.open(slot);
            fetch(STAGES - 1);
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                Word fragments[COUNT][4], weights[4];
#pragma unroll
                for (int eight = 0; eight < COUNT; eight++)
                    load_fragments(inputs[eight] + step * STEP_BYTES + 64 * pair, fragments[eight]);
#pragma unroll
                for (int dot = 0; dot < 2; dot++) {
                    reader.decode(slot, 2 * pair + dot, weights);
#pragma unroll
                    for (int eight = 0; eight < COUNT; eight++)
                        warp_dot(sums + 4 * eight, weights, fragments[eight][2 * dot], fragments[eight][2 * dot + 1]);
                }
            }
            spare = slot, slot = slot + Format::SLOT == end ? ring : slot + Format::SLOT;
        }
    }
};

// A thread's sums are of two outputs, 8 apart, for two rows of each eight.
INLINE int row_of(int sum) { return sum / 4 * 8 + lane() % 4 * 2 + sum % 2; }
INLINE int output_of(const Work& work, int sum) { return 16 * work.strip + lane() / 4 + sum / 2 % 2 * 8; }
INLINE bool is_stored(const Work& work, int sum) {
    return work.real && work.segment == 0 && row_of(sum) < work.rows && output_of(work, sum) < work.part.outputs;
}

// Waits for the kernel before, and then reads what it may have written.
INLINE void await_residuals(const Work& work, float* residuals) {
    const Job& job = work.job;
    await_inputs();
    release_next_kernel();
    if (!job.residual) return;
#pragma unroll
    for (int i = 0; i < 4 * EIGHTS; i++) {
        const float* row = job.residual + row_of(i) * job.residual_stride + work.part.first_output;
        if (is_stored(work, i)) residuals[i] = __ldcg(row + output_of(work, i));
    }
}

template <class Format, class... Later>
INLINE void sum_part(int part, const Work& work, int pair, float* sums, float* residuals) {
    if constexpr (sizeof...(Later) > 0)
        if (part > 0) return sum_part<Later...>(part - 1, work, pair, sums, residuals);
    const Job& job = work.job;
    int row = small_quotient(pair, job.fan);
    if (job.early && work.warp == 0) fetch_inputs(work, row, 0);  // or they would queue behind the weights
    Stream<Format> stream;
    stream.start(work);
    Format::fill(work.memory + GRID, work.part.planes, 32 * job.warps);
    meet(32 * job.warps);
    if (!job.early) await_residuals(work, residuals);
    if (!job.early && work.warp == 0) fetch_inputs(work, row, 0);
    float scale = threadIdx.x < work.rows ? __ldcg(job.row_scales + row) : 0;
#pragma unroll 1
    for (int first = 0, turn = 0; first < job.steps; first += work.held, turn++) {
        if (first) meet(32 * job.warps), fence_for_boxes();
        if (first && work.warp == 0) fetch_inputs(work, row, first);
        await_phase(work.memory, turn % 2);
        if (EIGHTS > 1 && work.rows > 8) stream.template multiply<EIGHTS>(work, first, sums);
        else stream.template multiply<1>(work, first, sums);
    }
    if (threadIdx.x < work.rows) {
        store_word(work.memory + PAIRS + 4 * lane(), pair);
        store_word(work.memory + SCALES + 4 * lane(), __float_as_uint(scale));
    }
}

// The warps of a strip's later segments leave their sums in their rings, and that of its first adds them in order.
INLINE void add_segments(const Work& work, float* sums) {
    const Job& job = work.job;
    __syncwarp();
    if (work.real && work.segment > 0)
#pragma unroll
        for (int i = 0; i < 4 * EIGHTS; i++) store_word(work.ring() + 128 * i + 4 * lane(), __float_as_uint(sums[i]));
    meet(32 * job.warps);
    if (work.real && work.segment == 0)
#pragma unroll 1
        for (int segment = 1; segment < job.segments; segment++)
#pragma unroll
            for (int i = 0; i < 4 * EIGHTS; i++)
                sums[i] += __uint_as_float(load_word(work.ring() + segment * job.ring_bytes + 128 * i + 4 * lane()));
}

extern "C" __global__ void __launch_bounds__(544, 1) narrow_matmul(const __grid_constant__ Job job) {
    extern __shared__ __align__(1024) char shared[];
    Shared memory = Shared(__cvta_generic_to_shared(shared));
    int warp = uniform(threadIdx.x / 32), rows = ROWS == 1 ? 1 : job.rows;
    int expert = 0, pair = ROWS == 1 ? blockIdx.y : lane();
    if (threadIdx.x == 0) init_barrier(memory, 1);
    if (job.tiles && !job.routed) await_inputs();
    if (job.tiles && ROWS == 1) {  // each pair is a tile, which spares a look at the lists
        expert = uniform(__ldcg(job.chosen + pair));
    } else if (job.tiles) {
        int count = __ldcg(job.tiles), start = __ldcg(job.tiles + 2 + 2 * blockIdx.y);
        rows = __ldcg(job.tiles + 3 + 2 * blockIdx.y);
        expert = uniform(blockIdx.y < count ? small_quotient(start, job.rows) : -1), rows = uniform(rows);
        if (expert >= 0 && int(threadIdx.x) < rows) pair = __ldcg(job.lists + start + lane());
    }
    if (expert < 0 || warp == job.warps) return await_inputs(), release_next_kernel();

    int index = Parts<FORMATS>::of_program(job.parts, blockIdx.x), own = small_quotient(warp, job.segments);
    const Part& part = job.parts[index];
    int strip = (blockIdx.x - part.first_program) * part.strips + own;
    int held = min(job.steps, (small_quotient(job.input_bytes, rows) - PADDING) / STEP_BYTES);
    bool real = 16 * strip < part.outputs;
    Work work{job, part, memory, warp, strip, warp - own * job.segments, real, expert, rows, held,
              held * STEP_BYTES + PADDING};

    float sums[4 * EIGHTS] = {}, residuals[4 * EIGHTS] = {};
    float expert_scale = job.expert_scales ? __ldg(job.expert_scales + expert) : 1;
    sum_part<FORMATS>(index, work, pair, sums, residuals);
    if (job.early) await_residuals(work, residuals);
    add_segments(work, sums);
#pragma unroll
    for (int i = 0; i < 4 * EIGHTS; i++) {
        if (!is_stored(work, i)) continue;
        float row_scale = __uint_as_float(load_word(memory + SCALES + 4 * row_of(i)));
        float product = sums[i] * expert_scale * part.scale * row_scale;
        float* out = job.out + load_word(memory + PAIRS + 4 * row_of(i)) * job.out_stride + part.first_output;
        out[output_of(work, i)] = job.residual ? product + residuals[i] : product;
    }
}
