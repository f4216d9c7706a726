// The DeltaNet recurrence on Hopper, for heads of 128, in chunks of 8 steps. The structure is that of `recurrence.py`.
//
// Chunks lie on a grid of positions, and a slot holds the state at the start of one. A row's read follows from that
// state and its chunk's steps up to its own, by the same arithmetic whether those are new or come from the trail.
//
// A program has 16 values of each of the HEADS value heads that share a key head. A warp for each keeps their state in
// registers. One more supplies them: it fetches states and steps, and multiplies keys and queries with each other.

struct Job {
    const float *steps, *trail;
    float *out, *states;
    const int *window_firsts, *window_sizes, *window_certain, *window_behind;
    const int *slots, *positions, *depths, *lineages, *run_ends, *ancestors;
    long long trail_base;
    int trail_span, width;
    int windows;  // that the layout has room for
};

constexpr int SIZE = 128, VALUES = 16, CHUNK = 8, TILES = SIZE / 8, BUFFERS = 4, THREADS = 32 * (HEADS + 1);

enum Gate { DECAY, BETA };

// What a program needs of a step. A head's decay and beta each come with three neighbours.
struct alignas(16) Step {
    float q[SIZE], k[SIZE];
    struct { float v[VALUES], gates[2][4]; } heads[HEADS];
    float padding[4];  // puts the steps of a chunk in different banks
};

// A program's part of a slot, as each lane's left operand for every tile of 8 keys.
struct States { float4 of[HEADS][TILES][32]; };

struct Stage {
    States states[BUFFERS];
    Step chunks[BUFFERS][CHUNK];
    float overlaps[2][CHUNK][CHUNK];  // of step i's key, and of its query, with step j's key
    Wide arrivals[BUFFERS];           // of the states
};

INLINE Shared address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Of a dot's sums, a lane has rows `row()` and `row() + 8` in columns `column()` and `column() + 1`.
INLINE int row() { return lane() / 4; }
INLINE int column() { return lane() % 4 * 2; }

INLINE int value_heads() { return HEADS * gridDim.y; }
INLINE int value_head(int head) { return blockIdx.y + head * gridDim.y; }
INLINE int channels() { return (2 + HEADS) * gridDim.y * SIZE; }
INLINE int gate_at(int head, Gate gate) { return channels() + gate * value_heads() + value_head(head); }

// The chunks of a program's windows. Each run of rows is reached from the stored state.
struct Route {
    const Job& job;
    int opened = -1, end_row = 0, certain, slot, committed;  // the window, by its turn in this program
    int run, run_end = 0, top, end = 0;                      // the run's rows, and their depths
    int depth = 0;                                           // of the chunk's first step; negative in the trail
    bool starts_run, starts_window;

    INLINE bool next() {
        depth += CHUNK;
        starts_run = depth >= end, starts_window = starts_run && run_end == end_row;
        if (!starts_run) return true;
        int absorbed = certain;
        run = run_end;
        if (starts_window) {
            int window = blockIdx.z + ++opened * gridDim.z;
            if (window >= job.windows) return false;
            run = __ldg(job.window_firsts + window), end_row = run + __ldg(job.window_sizes + window);
            certain = __ldg(job.window_certain + window), absorbed = -__ldg(job.window_behind + window);
            slot = __ldg(job.slots + run), committed = __ldg(job.positions + run);
        }
        run_end = __ldg(job.run_ends + run), top = __ldg(job.depths + run), end = top + run_end - run;
        depth = ((committed + absorbed) & -CHUNK) - committed;
        return run < end_row;
    }

    INLINE int buffer() const { return opened % BUFFERS; }

    INLINE States* stored() const {
        return reinterpret_cast<States*>(job.states) + (Wide(slot) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    }

    INLINE const float* step(int at) const {
        if (at >= top) return job.steps + Wide(run + at - top) * job.width;
        if (at >= 0) return job.steps + Wide(__ldg(job.ancestors + __ldg(job.lineages + run) + at)) * job.width;
        return job.trail + (job.trail_base + slot * job.trail_span + (committed + at) % job.trail_span) * job.width;
    }
};

// A dot of float32 is three of TF32: each operand is its leading 11 bits, and the rest.
template <int COUNT>
struct Operand {
    Word leading[COUNT], rest[COUNT];

    INLINE Operand(const float (&values)[COUNT]) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            leading[i] = __float_as_uint(values[i]) & 0xffffe000;
            rest[i] = __float_as_uint(values[i] - __uint_as_float(leading[i]));
        }
    }
};

INLINE void dot(float* first, float* second, float* third, const Operand<4>& left, const Operand<2>& right) {
    float_dot(first, left.leading, right.rest);
    float_dot(second, left.rest, right.leading);
    float_dot(third, left.leading, right.leading);
}

// A dot over all keys. Its three sums stay apart, so that none waits for another.
struct Total {
    float parts[3][4] = {};

    INLINE void add(const Operand<4>& left, const Operand<2>& right) { dot(parts[0], parts[1], parts[2], left, right); }
    INLINE float operator[](int i) const { return parts[0][i] + parts[1][i] + parts[2][i]; }
};

// A lane's share of one tile of step `row()`, in the order of a right operand or of a left one.
template <bool LEFT>
INLINE void load_tile(const Step* chunk, int tile, float (&share)[4]) {
    const Step& step = chunk[lane() % 8];
    bool query = lane() & (LEFT ? 8 : 16), later = lane() & (LEFT ? 16 : 8);
    load_fragments(address((query ? step.q : step.k) + 8 * tile + 4 * later), reinterpret_cast<Word(&)[4]>(share));
}

// The warp that supplies.

// Steps past the run's end keep what was there, which no earlier step reads.
INLINE void fetch_steps(const Route& route, Step* chunk) {
    const float* own = route.step(min(route.depth + lane() % CHUNK, route.end - 1));
    int head = lane() / 6, piece = lane() % 6;  // of a step's heads, in 16 bytes
    int query_at = blockIdx.y * SIZE + 4 * lane(), key_at = query_at + gridDim.y * SIZE;
    int value_at = (2 * gridDim.y + value_head(head)) * SIZE + blockIdx.x * VALUES + 4 * piece;
    int rest_at = piece < 4 ? value_at : gate_at(head, Gate(piece - 4)) & -4;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        auto step = reinterpret_cast<const float*>(__shfl_sync(~0u, Wide(own), i));
        auto copy = [&](const void* to, int from, bool wanted) {
            if (wanted && route.depth + i < route.end) copy_16_bytes(address(to) + 16 * lane(), step + from);
        };
        copy(chunk[i].q, query_at, true), copy(chunk[i].k, key_at, true), copy(chunk[i].heads, rest_at, head < HEADS);
    }
}

INLINE void fetch_states(const Route& route, Stage& stage) {
    Shared arrival = address(stage.arrivals + route.buffer());
    arrive_and_expect(arrival, sizeof(States));
    copy_bytes_once(address(stage.states + route.buffer()), route.stored(), sizeof(States), arrival);
}

INLINE void overlap(const Step* chunk, float (*overlaps)[CHUNK][CHUNK]) {
    Total total;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        float share[4];
        load_tile<true>(chunk, tile, share);
        total.add(share, {{share[0], share[2]}});
    }
#pragma unroll
    for (int i = 0; i < 4; i++) overlaps[i / 2][row()][column() + i % 2] = total[i];
}

INLINE void supply(const Job& job, Stage& stage) {
    Route route{job};
    int fetched = 0;
    bool more = true;
    if (lane() < BUFFERS) init_barrier(address(stage.arrivals + lane()), 1);
    __syncwarp();
#pragma unroll 1
    for (int turn = 1 - BUFFERS; turn < fetched; turn++) {
        if (turn >= 0) {
            await_copies<BUFFERS - 2>();
            meet(THREADS);
            overlap(stage.chunks[turn % BUFFERS], stage.overlaps);
            meet(THREADS);
        }
        more = more && route.next();
        if (more && route.starts_window && lane() == 0) fetch_states(route, stage);
        if (fetched == 0) await_inputs(), release_next_kernel();
        if (more) fetch_steps(route, stage.chunks[fetched++ % BUFFERS]);
        commit_copies();
    }
}

// The other warps. Their dots have a row for each value, and a column for each step or key.

INLINE int own_head() { return threadIdx.x / 32; }

INLINE float gate(const Step& step, Gate which) {
    return step.heads[own_head()].gates[which][gate_at(own_head(), which) % 4];
}

// For each step of a chunk: what its key and its query find in the state, and what it adds under its key.
struct Sums { float recalls[4], reads[4], changes[4] = {}, decay = 1; };

INLINE Sums recall(const float4 (&state)[TILES], const Step* chunk) {
    Total recalls, reads;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        float share[4];
        load_tile<false>(chunk, tile, share);
        Operand<4> values{{state[tile].x, state[tile].y, state[tile].z, state[tile].w}};
        recalls.add(values, {{share[0], share[1]}}), reads.add(values, {{share[2], share[3]}});
    }
    return {{recalls[0], recalls[1], recalls[2], recalls[3]}, {reads[0], reads[1], reads[2], reads[3]}};
}

// The serial steps, on those sums in place of the state.
INLINE void advance(Sums& sums, const Step* chunk, const float (*overlaps)[CHUNK][CHUNK]) {
#pragma unroll
    for (int j = 0; j < CHUNK; j++) {
        const Step& step = chunk[column() + j % 2];  // the jth, in the lane whose change counts
        float decay = gate(chunk[j], DECAY), changes[2];
        sums.decay *= decay;
#pragma unroll
        for (int value = 0; value < 2; value++) {
            float missing = fmaf(sums.recalls[2 * value + j % 2], -decay, step.heads[own_head()].v[2 * row() + value]);
            changes[value] = __shfl_sync(~0u, missing * gate(step, BETA), j / 2, 4);
        }
#pragma unroll
        for (int at = 0; at < 4; at++) {
            int i = column() + at % 2;
            float change = changes[at / 2], read = fmaf(overlaps[1][i][j], change, sums.reads[at] * decay);
            sums.recalls[at] = fmaf(overlaps[0][i][j], change, sums.recalls[at] * decay);
            sums.reads[at] = j <= i ? read : sums.reads[at];
            sums.changes[at] = j == i ? change : sums.changes[at] * decay;
        }
    }
}

INLINE void store_reads(const Route& route, const Sums& sums) {
    int depth = route.depth + column();
    long long head = (route.run + depth - route.top) * value_heads() + value_head(own_head());
    float2* out = opaque(reinterpret_cast<float2*>(route.job.out + head * SIZE + blockIdx.x * VALUES) + row());
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (route.top <= depth + i && depth + i < route.end)
            __stcg(out + i * value_heads() * SIZE / 2, {sums.reads[i], sums.reads[2 + i]});
}

// Takes the state to the start of the next chunk.
INLINE void absorb(float4 (&state)[TILES], const Sums& sums, const Step* chunk) {
    Operand<4> changes{{sums.changes[0], sums.changes[2], sums.changes[1], sums.changes[3]}};
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        float added[4] = {};
        int key = 8 * tile + row() / 2 + row() % 2 * 4;  // so that a lane's sums are for the keys of its operand
        dot(added, added, added, changes, {{chunk[column()].k[key], chunk[column() + 1].k[key]}});
        auto updated = [&](float old, int i) { return fmaf(old, sums.decay, added[i]); };
        float4& own = state[tile];
        own = {updated(own.x, 0), updated(own.y, 2), updated(own.z, 1), updated(own.w, 3)};
    }
}

INLINE void recur(const Job& job, Stage& stage) {
    Route route{job};
    float4 state[TILES];
    bool more = route.next();
    await_inputs(), release_next_kernel();
#pragma unroll 1
    for (int turn = 0; more; turn++, more = route.next()) {
        const Step* chunk = stage.chunks[turn % BUFFERS];
        auto trunk = stage.states[route.buffer()].of[own_head()];  // the state that the slot holds
        meet(THREADS);
        if (route.starts_run) {
            await_phase(address(stage.arrivals + route.buffer()), route.opened / BUFFERS % 2);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) state[tile] = trunk[tile][lane()];
        }
        Sums sums = recall(state, chunk);
        meet(THREADS);
        advance(sums, chunk, stage.overlaps);
        store_reads(route, sums);

        int following = route.depth + CHUNK;
        bool last_certain = following <= route.certain && route.certain < following + CHUNK;
        if (following < route.end || last_certain) absorb(state, sums, chunk);
        if (!last_certain) continue;
        if (route.run_end < route.end_row) {
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) trunk[tile][lane()] = state[tile];
            fence_for_boxes();
        }
        float4* stored = opaque(route.stored()->of[own_head()][0] + lane());
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) __stcs(stored + 32 * tile, state[tile]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) delta_recur(const __grid_constant__ Job job) {
    extern __shared__ Stage stage[];
    if (uniform(own_head()) == HEADS) supply(job, *stage);
    else recur(job, *stage);
}
