// The DeltaNet recurrence on Hopper, for heads of 128. Replayed, certain and drafted rows all take the one serial step.
//
// A program has 16 values of one head, and a thread 8 keys of two of them. Steps reach shared memory in batches, ahead
// of their turn. The state lies in memory as the Triton kernel has it. The structure is that of `recurrence.py`.

struct Job {
    const float *steps, *trail;
    float *out, *states;
    const int *window_firsts, *window_sizes, *window_certain, *window_behind;
    const int *slots, *positions, *depths, *lineages, *run_ends, *ancestors;
    long long trail_base;
    int trail_span, key_heads, width;
    int windows;  // that the layout has room for
};

constexpr int SIZE = 128, VALUES = 16, BATCH = 8, BUFFERS = 4;

// What a program needs of a step. The head's decay and beta each come with three neighbours.
struct alignas(16) Step {
    float q[SIZE], k[SIZE], v[VALUES], decays[4], betas[4];
};

// Lanes two apart have the same two values in the other order, so each of them finishes the sums of its first.
struct State { float4 of[2][2]; };

INLINE int first_value() { return threadIdx.x / 32 * 4 + lane() % 2 * 2 + lane() / 2 % 2; }
INLINE int first_key() { return lane() / 2 * 4; }
INLINE int query_at(const Job& job) { return blockIdx.y % job.key_heads * SIZE; }
INLINE int value_at(const Job& job) { return (2 * job.key_heads + blockIdx.y) * SIZE + blockIdx.x * VALUES; }
INLINE int decay_at(const Job& job) { return (2 * job.key_heads + gridDim.y) * SIZE + blockIdx.y; }
INLINE float across(float value, int distance) { return __shfl_xor_sync(~0u, value, distance); }

INLINE float* state_of(const Job& job, int slot) {
    return job.states + ((Wide(slot) * gridDim.y + blockIdx.y) * SIZE + blockIdx.x * VALUES) * SIZE;
}

template <bool STORE>
INLINE void transfer(State& state, float* stored) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int value = first_value() ^ i / 2, key = first_key() + i % 2 * 64;
        auto at = reinterpret_cast<float4*>(stored + value / 8 * 1024 + key / 16 * 128 + value % 8 * 16 + key % 16);
        if (STORE) __stcs(at, state.of[i / 2][i % 2]);
        else state.of[i / 2][i % 2] = __ldcs(at);
    }
}

INLINE float dot(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))); }

// The first value's sum over 16 keys: this lane's, and those of the lane two on.
INLINE float recall(const State& state, const float4 (&keys)[2]) {
    auto own = [&](int value) { return dot(state.of[value][0], keys[0]) + dot(state.of[value][1], keys[1]); };
    return own(0) + across(own(1), 2);
}

// The sum over all keys.
INLINE float finish(float recalled) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) recalled += across(recalled, distance);
    return recalled;
}

// A thread's share of a step.
struct Share {
    float4 queries[2], keys[2];
    float value, decay, beta;
};

INLINE float4 four(const float* keys, int half) {
    return *reinterpret_cast<const float4*>(keys + first_key() + 64 * half);
}

INLINE Share share_of(const Job& job, const Step& step) {
    float decay = step.decays[decay_at(job) % 4], beta = step.betas[(decay_at(job) + gridDim.y) % 4];
    return {{four(step.q, 0), four(step.q, 1)}, {four(step.k, 0), four(step.k, 1)}, step.v[first_value()], decay, beta};
}

INLINE Share share_of(const Job& job, const float* step) {
    const float *q = step + query_at(job), *k = q + job.key_heads * SIZE, *gates = step + decay_at(job);
    const float* value = step + value_at(job) + first_value();
    return {{four(q, 0), four(q, 1)}, {four(k, 0), four(k, 1)}, *value, gates[0], gates[gridDim.y]};
}

// Returns what the query reads, as `recall` does.
INLINE float advance(State& state, const Share& step) {
    float change = fmaf(finish(recall(state, step.keys)), -step.decay, step.value) * step.beta;
    float changes[2] = {change, across(change, 2)};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float4 &own = state.of[i / 2][i % 2], key = step.keys[i % 2];
        auto updated = [&](float old, float k) { return fmaf(changes[i / 2], k, old * step.decay); };
        own = {updated(own.x, key.x), updated(own.y, key.y), updated(own.z, key.z), updated(own.w, key.w)};
    }
    return recall(state, step.queries);
}

INLINE void store_read(const Job& job, int row, float read) {
    job.out[(Wide(row) * gridDim.y + blockIdx.y) * SIZE + blockIdx.x * VALUES + first_value()] = read;
}

// `finish` for a whole batch, with the same terms meeting in the same order. Lanes 4n to 4n + 3 get the sums of step n.
INLINE float finish_batch(float (&reads)[BATCH]) {
#pragma unroll
    for (int distance = 4, count = BATCH / 2; count; distance *= 2, count /= 2)
#pragma unroll
        for (int i = 0; i < count; i++) {
            bool odd = lane() & distance;
            float kept = odd ? reads[2 * i + 1] : reads[2 * i], given = odd ? reads[2 * i] : reads[2 * i + 1];
            reads[i] = kept + across(given, distance);
        }
    return reads[0];
}

// The steps that a slot is behind by, a batch at a time.
struct Replay {
    static constexpr bool READS = false, branches = false;
    const Job& job;
    int slot, index, end;

    INLINE const float* step(int i) const {
        return job.trail + (job.trail_base + slot * job.trail_span + (index + i) % job.trail_span) * job.width;
    }
    INLINE void next() { index += BATCH; }
};

// A window's certain rows, and then the path to the end of each run of drafts. An index is a depth.
struct Route {
    static constexpr bool READS = true;
    const Job& job;
    int first, certain, run, end_row;
    int index = -BATCH, end = certain, lineage = -1;
    bool branches = false;  // this batch starts from the state after the certain rows

    INLINE int row(int i) const { return lineage < 0 ? first + index + i : __ldg(job.ancestors + lineage + index + i); }
    INLINE const float* step(int i) const { return job.steps + Wide(row(i)) * job.width; }

    INLINE void next() {
        index += BATCH;
        if ((branches = index >= end && run < end_row)) {
            lineage = __ldg(job.lineages + run), run = __ldg(job.run_ends + run);
            index = certain, end = __ldg(job.depths + run - 1) + 1;
        }
    }
};

// Each warp fetches two steps of the batch.
template <class Path>
INLINE void fetch(const Job& job, Path& path, Step* batch) {
    int own_at = query_at(job) + 4 * lane();
    int rest_at = lane() < 4 ? value_at(job) + 4 * lane() : (decay_at(job) + lane() % 2 * gridDim.y) / 4 * 4;
#pragma unroll
    for (int turn = 0; turn < 2; turn++) {
        int i = threadIdx.x / 32 + 4 * turn;
        if (path.index + i >= path.end) break;
        const float* step = path.step(i);
        Shared to = __cvta_generic_to_shared(batch + i) + 16 * lane();
        copy_16_bytes(to, step + own_at), copy_16_bytes(to + 4 * SIZE, step + own_at + job.key_heads * SIZE);
        if (lane() < 6) copy_16_bytes(to + 8 * SIZE, step + rest_at);
    }
    commit_copies();
    path.next();
}

// Leaves the state that the last certain step gave.
template <class Path>
INLINE void walk(const Job& job, Path path, State& state, Step (*batches)[BATCH]) {
    Path ahead = path;
    State trunk = {};
    bool branched = false;
#pragma unroll 1
    for (int buffer = 0; buffer < BUFFERS - 1; buffer++) fetch(job, ahead, batches[buffer]);
#pragma unroll 1
    for (int buffer = 0, spare = BUFFERS - 1; path.index < path.end;
         path.next(), spare = buffer, buffer = (buffer + 1) % BUFFERS) {
        await_copies<BUFFERS - 2>();
        __syncthreads();
        fetch(job, ahead, batches[spare]);
        if (path.branches && branched) state = trunk;
        if (path.branches && !branched) trunk = state, branched = true;
        if (path.index + BATCH <= path.end) {
            float reads[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) reads[i] = advance(state, share_of(job, batches[buffer][i]));
            if constexpr (Path::READS) store_read(job, path.row(lane() / 4), finish_batch(reads));
        } else {
            float own_read = 0;
#pragma unroll 1
            for (int i = 0; path.index + i < path.end; i++) {
                float read = finish(advance(state, share_of(job, batches[buffer][i])));
                own_read = lane() / 4 == i ? read : own_read;
            }
            if constexpr (Path::READS)
                if (path.index + lane() / 4 < path.end) store_read(job, path.row(lane() / 4), own_read);
        }
    }
    if (branched) state = trunk;
    __syncthreads();
}

// Brings what a route will read of the layout into the cache, while the kernel before this one still runs.
INLINE void rehearse(Route route) {
#pragma unroll 1
    for (int batch = 0; batch < 2 * BUFFERS && route.index < route.end; batch++, route.next())
        if (route.lineage >= 0) prefetch_to_processor(route.job.ancestors + route.lineage + route.index);
}

struct Window {
    int first, size, certain, behind, slot, committed;

    static INLINE Window read(const Job& job, int index) {
        if (index >= job.windows) return {};
        int first = __ldg(job.window_firsts + index), size = __ldg(job.window_sizes + index);
        int certain = __ldg(job.window_certain + index), behind = __ldg(job.window_behind + index);
        if (size == 0) return {};
        return {first, size, certain, behind, __ldg(job.slots + first), __ldg(job.positions + first)};
    }

    INLINE Window of_lane(int lane) const {
        auto get = [&](int value) { return __shfl_sync(~0u, value, lane); };
        return {get(first), get(size), get(certain), get(behind), get(slot), get(committed)};
    }
};

// Each lane has a window. With many streams their states set the time, so two are always on their way.
INLINE void recur(const Job& job, Window own, int count, Step (*batches)[BATCH]) {
    State next_state;
    Share next_share;
    Window next = own.of_lane(0);
    auto fetch_share = [&] { next_share = share_of(job, job.steps + Wide(next.first) * job.width); };
    transfer<false>(next_state, state_of(job, next.slot));
#pragma unroll 1
    for (int index = 0; index < count; index++) {
        Window window = next;
        State state = next_state;
        if (threadIdx.x == index + 2 && index + 2 < count)
            prefetch(reinterpret_cast<const char*>(state_of(job, own.slot)), 4 * VALUES * SIZE);
        Route route{job, window.first, window.certain, window.first + window.certain, window.first + window.size};
        route.next();
        if (index == 0 && window.certain < window.size) rehearse(route);
        if (window.behind)
            walk(job, Replay{job, window.slot, window.committed - window.behind, window.committed}, state, batches);
        if (index == 0) await_inputs(), release_next_kernel(), fetch_share();
        Share share = next_share;
        if (index + 1 < count) {
            next = own.of_lane(index + 1);
            transfer<false>(next_state, state_of(job, next.slot));
            fetch_share();
        }
        if (window.size == 0) continue;
        if (window.size == 1 && window.certain == 1) store_read(job, window.first, finish(advance(state, share)));
        else walk(job, route, state, batches);
        transfer<true>(state, state_of(job, window.slot));
    }
}

extern "C" __global__ void __launch_bounds__(128, 3) delta_recur(const __grid_constant__ Job job) {
    extern __shared__ Step batches[][BATCH];
#pragma unroll 1
    for (int first = blockIdx.z; first < job.windows; first += 32 * gridDim.z) {
        Window own = Window::read(job, first + lane() * gridDim.z);
        if (int count = 32 - __clz(__ballot_sync(~0u, own.size))) recur(job, own, count, batches);
    }
    if (blockIdx.z == 0) await_inputs();
}
