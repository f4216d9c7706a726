// The streamed matmul, for Hopper. It adds the products that the Triton kernel adds, in the same order.
//
// A program takes some strips of one part of the matrix, over one segment of the columns. Each warp fetches and
// multiplies one or two strips, through a ring of its own, and a last warp fetches the input rows for them all. So
// warps seldom wait for each other, and weights are on their way while the kernel before this one still runs.
//
// The launcher defines ROWS, GROUPED (whether four warps make a dot together), STAGES (the slots of a ring), THREADS
// (at the most) and TABLE_BYTES (the most that a part needs).

struct Job {
    Part parts[4];
    Ahead ahead[8];
    const float *row_scales, *residual;
    float* out;  // with several segments, their bare sums: [segments, rows, out_stride]
    long long residual_stride, out_stride;
    int rows, steps, segment_steps;
    int early;  // the kernel before this one did not write the input
    int paced;  // until the input has come, only two steps are fetched at a time: more hold up the kernel before
};

constexpr int HALF_STEP = 128 * ROWS, INPUT_SLOT = 2 * HALF_STEP;  // bytes of input, for 64 and 128 columns
constexpr int BARRIERS = STAGES * INPUT_SLOT, SCALES = BARRIERS + 256, GRID = SCALES + 512;
constexpr int RINGS = GRID + TABLE_BYTES;
constexpr int LEAD = 2;  // steps before its end, at which a program prefetches the next matrix
static_assert(0 < LEAD && LEAD <= STAGES, "the last step is never marked as read, and every step must be fetched");

// What a warp needs to know of its program's work.
struct Work {
    const Job& job;
    const Part& part;
    Shared memory;
    int first, steps;  // of its segment

    // Each slot of inputs has a barrier that says that it is full, and one that it was read.
    INLINE Shared inputs(int slot) const { return memory + slot * INPUT_SLOT; }
    INLINE Shared full(int slot) const { return memory + BARRIERS + 16 * slot; }
    INLINE Shared read(int slot) const { return full(slot) + 8; }
    INLINE Shared scales_full() const { return full(STAGES); }
};

INLINE void fetch_inputs(const Work& work, const TensorMap& x, int step) {
    if (lane() == 0) {
        int column = 128 * (work.first + step), row = ROWS * blockIdx.x, slot = step % STAGES;
        arrive_and_expect(work.full(slot), INPUT_SLOT);
        copy_box(work.inputs(slot), x, column, row, work.full(slot));
        copy_box(work.inputs(slot) + HALF_STEP, x, column + 64, row, work.full(slot));
    }
    __syncwarp();
}

INLINE void fetch_row_scales(const Work& work) {
#pragma unroll
    for (int row = lane(); row < (ROWS + 31) / 32 * 32; row += 32) {
        float scale = __ldcg(work.job.row_scales + min(ROWS * blockIdx.x + row, work.job.rows - 1));
        store_word(work.memory + SCALES + 4 * row, __float_as_uint(scale));
    }
    __syncwarp();
    if (lane() == 0) arrive(work.scales_full());
}

// All that the last warp does.
INLINE void feed(const Work& work, const TensorMap& x) {
    if (!work.job.early) await_inputs();
#pragma unroll 1
    for (int step = 0; step < min(STAGES, work.steps); step++) fetch_inputs(work, x, step);
    if (!work.job.early) release_next_kernel();
    if (gridDim.z == 1) fetch_row_scales(work);
#pragma unroll 1
    for (int step = 0; step < work.steps - LEAD; step++) {
        await_phase(work.read(step % STAGES), step / STAGES % 2);
        if (!GROUPED) fence_for_boxes();
        if (step + STAGES < work.steps) fetch_inputs(work, x, step + STAGES);
    }
    if (blockIdx.x == 0)
        prefetch_next_matrix(work.job.ahead, blockIdx.z * gridDim.y + blockIdx.y, gridDim.y * gridDim.z);
}

// A step of dots by one warp. Its strips share each fragment of the inputs.
template <int STRIPS, class Format>
INLINE void multiply_alone(
    Format (&readers)[STRIPS], Shared slot, Shared inputs, Shared odd_inputs, float (*sums)[ROWS / 2]
) {
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        Word fragments[ROWS / 8][4], weights[4];
        Shared at = (pair % 2 ? odd_inputs : inputs) + pair / 2 * HALF_STEP;
#pragma unroll
        for (int eight = 0; eight < ROWS / 8; eight++) load_fragments(at + 1024 * eight, fragments[eight]);
#pragma unroll
        for (int dot = 0; dot < 2; dot++)
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                readers[strip].decode(slot + strip * Format::SLOT, 2 * pair + dot, weights);
#pragma unroll
                for (int eight = 0; eight < ROWS / 8; eight++)
                    warp_dot(sums[strip] + 4 * eight, weights, fragments[eight][2 * dot],
                             fragments[eight][2 * dot + 1]);
            }
    }
}

// A step of dots by four warps. Some are decoded while those before them run, and the last still run when it returns.
template <class Format>
INLINE void multiply_in_groups(Format& reader, Shared slot, Shared inputs, Shared last_read, float* sums) {
    constexpr int DOTS = ROWS < 128 ? 2 : 1;  // at a time, as the registers allow
#pragma unroll
    for (int first = 0; first < 8; first += DOTS) {
        Word weights[DOTS][4];
#pragma unroll
        for (int dot = 0; dot < DOTS; dot++) reader.decode(slot, first + dot, weights[dot]);
#pragma unroll
        for (int i = 0; i < 4 * DOTS; i++) pin(weights[i / 4][i % 4]);
        begin_dots();
#pragma unroll
        for (int dot = first; dot < first + DOTS; dot++)
            group_dot<ROWS>(sums, weights[dot - first], inputs, dot / 4 * HALF_STEP + dot % 4 * 32);
        commit_dots();
        await_dots<1>();
        if (first == 0 && last_read && lane() == 0) arrive(last_read);
    }
}

// A warp that is not `real` only makes up its group of four, with whatever lies in another's ring.
template <int STRIPS, class Format>
INLINE void sum_segment(const Work& work, int strip, int ring, bool real, float (*sums)[ROWS / 2]) {
    constexpr int SLOT = STRIPS * Format::SLOT;
    Format readers[STRIPS];
    Shared slots = opaque(work.memory + RINGS + ring * STAGES * Format::SLOT), spare = slots;
#pragma unroll
    for (int i = 0; i < STRIPS; i++) {
        int step = (strip + i) / 4 * work.job.steps + work.first;
        readers[i].start({work.part.planes, step, (strip + i) % 4 * 16, work.memory + GRID});
    }
    Wide policy = read_once_policy();
    int fetches = real ? work.steps : 0;
    auto fetch = [&](Shared slot, int step) {
#pragma unroll
        for (int i = 0; i < STRIPS; i++) readers[i].fetch(slot + i * Format::SLOT, {policy, step < fetches});
        commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++, spare = opaque(spare + SLOT)) {
        if (work.job.paced && !has_passed(work.full(0), 0)) await_copies<1>();
        fetch(spare, step);
    }
    Shared inputs = opaque(work.memory + lane() % 8 * 128 + 16 * (lane() / 8 ^ lane() % 8));
    Shared odd_inputs = opaque(inputs ^ 64);

    int step = 0, slot = 0, before = 0, parity = 0;
#pragma unroll 1
    do {  // if the loop could be skipped, ptxas would wait for each dot of a group before it starts the next
        // The step before was read. At its own end, the arrival could overtake loads that no dot had waited for.
        if (!GROUPED && step && lane() == 0) arrive(work.read(before));
        await_copies<STAGES - 2>();
        __syncwarp();
        fetch(spare, step + STAGES - 1);
        Shared own = spare = slots + slot * SLOT;
#pragma unroll
        for (int i = 0; i < STRIPS; i++) readers[i].open(own + i * Format::SLOT);
        await_phase(work.full(slot), parity);
        if constexpr (GROUPED)
            multiply_in_groups(readers[0], own, work.inputs(slot), step ? work.read(before) : 0, sums[0]);
        else
            multiply_alone(readers, own, inputs + slot * INPUT_SLOT, odd_inputs + slot * INPUT_SLOT, sums);
        before = slot;
        if (++slot == STAGES) slot = 0, parity ^= 1;
    } while (++step < work.steps);
    if constexpr (GROUPED) {
        await_dots<0>();
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) pin(sums[0][i]);
    }
}

template <int STRIPS, class Format, class... Later>
INLINE void sum_part(int part, const Work& work, int strip, int ring, bool real, float (*sums)[ROWS / 2]) {
    if (part == 0 || sizeof...(Later) == 0) sum_segment<STRIPS, Format>(work, strip, ring, real, sums);
    else if constexpr (sizeof...(Later) > 0) sum_part<STRIPS, Later...>(part - 1, work, strip, ring, real, sums);
}

// Four eights of rows at a time: all their loads first, since a store might be to the same place for all C++ knows.
INLINE void store(const Work& work, int strip, float* sums) {
    constexpr int AT_ONCE = ROWS < 32 ? ROWS / 2 : 16;
    const Job& job = work.job;
    const Part& part = work.part;
    int output = 16 * strip + lane() / 4, first_row = ROWS * blockIdx.x + lane() % 4 * 2;
    float* out = job.out + blockIdx.z * job.rows * job.out_stride + part.first_output + output;
    if (gridDim.z == 1) await_phase(work.scales_full(), 0);
#pragma unroll
    for (int first = 0; first < ROWS / 2; first += AT_ONCE) {
        auto row = [&](int i) { return first_row + i / 4 * 8 + i % 2; };
        auto there = [&](int i) { return row(i) < job.rows && output + i / 2 % 2 * 8 < part.outputs; };
        if (gridDim.z == 1) {
#pragma unroll
            for (int i = first; i < first + AT_ONCE; i += 4) {
                Word scales[2];
                load_words(work.memory + SCALES + lane() % 4 * 8 + 8 * i, scales);
#pragma unroll
                for (int j = 0; j < 4; j++) sums[i + j] = sums[i + j] * part.scale * __uint_as_float(scales[j % 2]);
            }
            if (job.residual) {
                const float* residual = job.residual + part.first_output + output;
#pragma unroll
                for (int i = first; i < first + AT_ONCE; i++)
                    sums[i] += there(i) ? __ldcg(residual + row(i) * job.residual_stride + i / 2 % 2 * 8) : 0;
            }
        }
#pragma unroll
        for (int i = first; i < first + AT_ONCE; i++)
            if (there(i)) out[row(i) * job.out_stride + i / 2 % 2 * 8] = sums[i];
    }
}

// `own` counts a warp's first strip from its program's.
template <int STRIPS>
INLINE void multiply(int part, const Work& work, int first_strip, int own, bool real) {
    float sums[STRIPS][ROWS / 2] = {};
    sum_part<STRIPS, FORMATS>(part, work, first_strip + own, real ? own : 0, real, sums);
    await_inputs();
    release_next_kernel();
#pragma unroll
    for (int i = 0; i < STRIPS; i++)
        if (real) store(work, first_strip + own + i, sums[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
stream_matmul(const __grid_constant__ TensorMap x, const __grid_constant__ Job job) {
    extern __shared__ __align__(1024) char shared[];
    int index = Parts<FORMATS>::of_program(job.parts, blockIdx.y);
    const Part& part = job.parts[index];

    int first_strip = (blockIdx.y - part.first_program) * part.strips, first = blockIdx.z * job.segment_steps;
    int strips = min(part.strips, (part.outputs + 15) / 16 - first_strip);
    int pairs = GROUPED ? 0 : min(part.pairs, strips / 2);
    int warps = GROUPED ? (strips + 3) / 4 * 4 : strips - pairs, warp = uniform(threadIdx.x / 32);
    Work work{job, part, Shared(__cvta_generic_to_shared(shared)), first, min(job.segment_steps, job.steps - first)};
    if (threadIdx.x == 0) prefetch_map(x);
    if (threadIdx.x <= 2 * STAGES) init_barrier(work.full(0) + 8 * threadIdx.x, threadIdx.x % 2 ? warps : 1);
    Parts<FORMATS>::fill_table(index, part, work.memory + GRID, blockDim.x);
    __syncthreads();

    if (int feeder = blockDim.x / 32 - (GROUPED ? 4 : 1); warp >= feeder) {
        if constexpr (GROUPED) give_up_registers<32>();
        if (warp == blockDim.x / 32 - 1) feed(work, x);
    } else if (!GROUPED && warp < pairs) {
        if constexpr (!GROUPED) multiply<2>(index, work, first_strip, 2 * warp, true);
    } else if (warp < warps) {
        if constexpr (GROUPED) take_registers<(480 - 32) / (THREADS / 128 - 1) / 8 * 8>();
        multiply<1>(index, work, first_strip, pairs + warp, pairs + warp < strips);
    }
}
