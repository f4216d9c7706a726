// A warp's reader for each format. They take the planes that the Triton decoders take, and make the same float16.
//
// A strip is 16 rows of a matrix, and a step is 128 of its columns. `fetch` starts to copy the strip's next step into
// a slot of SLOT bytes. Once that has arrived, `open` and `decode` give the operand of each of the step's 8 dots:
// for quad g and its thread t, columns 2t and 2t + 1 of rows g and g + 8, and then the same 8 columns on.

// Where a warp starts: at a step of a tile, counted through all tiles, and a row of that tile.
struct Start { const char* const* planes; int step, row; };
struct Fetch { Wide policy; bool wanted; };

// A plane with ROW bytes of each row in a step. Its pieces of 16 bytes are swizzled, so no two rows share a bank.
template <int ROW, int STRIDE = 64 * ROW>
struct Plane {
    const char* from;
    unsigned written[ROW / 128 + 1], read_at[ROW / 32];  // by this lane, in a slot

    static INLINE int place(int piece) { return 16 * (piece ^ piece / 8 % (ROW / 16)); }

    INLINE void start(const char* plane, Start start) {
        from = plane + Wide(start.step) * STRIDE + start.row * ROW + 16 * lane();
#pragma unroll
        for (int i = 0; i <= ROW / 128; i++) written[i] = opaque(place(lane()) ^ 64 * i);
#pragma unroll
        for (int i = 0; i < ROW / 32; i++) read_at[i] = opaque(place(lane() % 16 * (ROW / 16) + lane() / 16) ^ 32 * i);
    }

    INLINE void fetch(Shared to, Fetch how, int further = 0) {
#pragma unroll
        for (int turn = 0; turn < ROW / 32; turn++) {
            Shared at = to + written[ROW == 128 ? turn % 2 : 0] + 512 * turn;
            copy_16_bytes(at, from + further + 512 * turn, how.policy, how.wanted);
        }
    }

    INLINE void advance() { from += STRIDE; }

    // The words from 16 * index on, of all rows, where a dot's operand has its columns.
    INLINE void read(Shared at, int index, Word (&words)[4]) { load_fragments(at + read_at[index], words); }
};

// The thin planes, fetched by one instruction: the scales, and with PLANES > 1 the factors, and then Q5_K's high bits.
template <int PLANES>
struct Thin {
    static constexpr int FACTORS = 128, HIGH = 192, PIECES = PLANES == 1 ? 8 : PLANES == 2 ? 12 : 28;
    const char* from;
    unsigned stride, strides;  // the next, and the sum of two: a row has one word of factors for two steps

    INLINE void start(Start start) {
        int at = 16 * lane(), plane = PLANES == 1 || at < FACTORS ? 1 : at < HIGH ? 2 : 3;
        int row = plane == 1 ? 8 : plane == 2 ? 4 : 16, within = at - (plane == 1 ? 0 : plane == 2 ? FACTORS : HIGH);
        from = start.planes[plane] + (Wide(start.step >> (plane == 2)) * 64 + start.row) * row + within;
        stride = plane == 2 && start.step % 2 == 0 ? 0 : 64 * row, strides = plane == 2 ? 64 * row : 128 * row;
        if (PLANES > 1) strides = opaque(strides);
    }

    INLINE void fetch(Shared to, Fetch how) {
        copy_16_bytes(to + 16 * lane(), from, how.policy, how.wanted & lane() < PIECES);
        from += stride, stride = strides - stride;
    }

    // Of the quad's first or second row.
    static INLINE void scales(Shared at, int row, Word (&words)[2]) {
        load_words(at + lane() / 4 * 8 + row * 64, words);
    }
    static INLINE Word factors(Shared at, int row) { return load_word(at + FACTORS + lane() / 4 * 4 + row * 32); }
};

// The lower or upper bytes of two words, less `zero`. A byte in the mantissa of 1024 is its own number.
INLINE Word octets(Word words, int upper, int zero) {
    Word exponents = 0x64646464 + threadIdx.y;  // a constant would be moved into a register again for each use
    return add2(__byte_perm(words, exponents, upper ? 0x4341 : 0x4240), (0xe400 + zero) * 0x10001u);
}

// Q4_K, and with HIGH Q5_K: see `_subnormal_planes` in linear.py.
template <bool HIGH>
struct Subnormal {
    using Rest = Thin<2 + HIGH>;
    static constexpr int SLOT = HIGH ? 1536 : 1280;
    Plane<64> plane;
    Rest rest;
    Word codes[2][4], high[2], scales[2][2], minimums[2][2];

    INLINE void start(Start at) { plane.start(at.planes[0], at), rest.start(at); }
    INLINE void fetch(Shared slot, Fetch how) { plane.fetch(slot, how), plane.advance(), rest.fetch(slot + 1024, how); }

    INLINE void open(Shared slot) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            Word pairs[2], factors = Rest::factors(slot + 1024, row);
            Rest::scales(slot + 1024, row, pairs);
            if (HIGH) high[row] = load_word(slot + 1024 + Rest::HIGH + 128 * row + 4 * lane());
#pragma unroll
            for (int i = 0; i < 2; i++) {
                scales[row][i] = mul2(add2(onto(pairs[i], 0x03ff03ff, 0x64006400), 0xe400e400), twice(factors, 0));
                minimums[row][i] = mul2(pairs[i] >> 6 & 0x03f003f0, neg2(twice(factors, 1)));
            }
        }
        plane.read(slot, 0, codes[0]), plane.read(slot, 1, codes[1]);
    }

    INLINE void decode(Shared, int dot, Word (&weights)[4]) {
        int group = dot / 2, at = group % 2 * 4;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Word code = codes[dot % 2][i] >> group / 2 * 8 & 0x000f000f << at;
            int rise = at + 4 - (2 * dot + i / 2);
            if (HIGH) code = onto(rise < 0 ? high[i % 2] >> -rise : high[i % 2] << rise, 0x00100010 << at, code);
            Word scale = twice(scales[i % 2][group / 2], group % 2);
            weights[i] = fma2(code, scale, twice(minimums[i % 2][group / 2], group % 2));
        }
    }
};

using Q4_K = Subnormal<false>;
using Q5_K = Subnormal<true>;

struct Q6_K {
    static constexpr int SLOT = 1792;
    Plane<64> lower;
    Plane<32> upper;
    Thin<2> rest;
    Word low[2][4], high[4], scales[2][4];

    INLINE void start(Start at) { lower.start(at.planes[0], at), upper.start(at.planes[3], at), rest.start(at); }

    INLINE void fetch(Shared slot, Fetch how) {
        lower.fetch(slot, how), upper.fetch(slot + 1024, how), rest.fetch(slot + 1536, how);
        lower.advance(), upper.advance();
    }

    INLINE void open(Shared slot) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            Word bytes[2], factor = twice(rest.factors(slot + 1536, row), 0);
            rest.scales(slot + 1536, row, bytes);
#pragma unroll
            for (int i = 0; i < 4; i++) scales[row][i] = mul2(octets(bytes[i % 2], i / 2, 128), factor);
        }
        lower.read(slot, 0, low[0]), lower.read(slot, 1, low[1]), upper.read(slot + 1024, 0, high);
    }

    // Dots four apart have their codes a byte apart in both planes, so they are put together at once.
    INLINE void decode(Shared, int dot, Word (&weights)[4]) {
        int rise = 4 - dot % 4 * 2;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Word nibbles = low[dot % 2][i] >> dot / 2 % 2 * 4 & 0x0f0f0f0f;
            Word bytes = onto(rise < 0 ? high[i] >> -rise : high[i] << rise, 0x30303030, nibbles);
            weights[i] = mul2(octets(bytes, dot / 4, 32), twice(scales[i % 2][dot / 2], dot % 2));
        }
    }
};

struct Q8_0 {
    static constexpr int SLOT = 2176;
    Plane<128> plane;
    Thin<1> rest;
    Word scales[2][2];

    INLINE void start(Start at) { plane.start(at.planes[0], at), rest.start(at); }
    INLINE void fetch(Shared slot, Fetch how) { plane.fetch(slot, how), plane.advance(), rest.fetch(slot + 2048, how); }
    INLINE void open(Shared slot) { rest.scales(slot + 2048, 0, scales[0]), rest.scales(slot + 2048, 1, scales[1]); }

    INLINE void decode(Shared slot, int dot, Word (&weights)[4]) {
        plane.read(slot, dot % 4, weights);
#pragma unroll
        for (int i = 0; i < 4; i++)
            weights[i] = mul2(octets(weights[i], dot / 4, 128), twice(scales[i % 2][dot / 4], dot / 2 % 2));
    }
};

// See minifloats.py for where a word has its four codes.
struct NVFP4 {
    static constexpr int SLOT = 1152;
    Plane<64> plane;
    Thin<1> rest;
    Word codes[2][4], scales[2][4];

    INLINE void start(Start at) { plane.start(at.planes[0], at), rest.start(at); }
    INLINE void fetch(Shared slot, Fetch how) { plane.fetch(slot, how), plane.advance(), rest.fetch(slot + 1024, how); }

    INLINE void open(Shared slot) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            Word bytes[2];
            rest.scales(slot + 1024, row, bytes);
#pragma unroll
            for (int i = 0; i < 4; i++) scales[row][i] = (i < 2 ? bytes[i] << 7 : bytes[i - 2] >> 1) & 0x7f807f80;
        }
        plane.read(slot, 0, codes[0]), plane.read(slot, 1, codes[1]);
    }

    INLINE void decode(Shared, int dot, Word (&weights)[4]) {
        int index = dot / 2, sign = index == 1 ? 3 : index - index / 2, magnitude = 3 * index;
        Word mask = (1 << 15 - sign | 7 << 9 - magnitude) * 0x10001u, factor = 1 << sign | 1 << magnitude;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Word raised = sign == magnitude ? codes[dot % 2][i] << sign : (codes[dot % 2][i] & mask) * factor;
            weights[i] = mul2(raised & 0x8e008e00, twice(scales[i % 2][dot / 2], dot % 2));
        }
    }
};

// Its plane has steps of 64 columns.
struct F16 {
    static constexpr int SLOT = 4096;
    Plane<128, 16384> plane;

    INLINE void start(Start at) { plane.start(at.planes[0], at); }
    INLINE void fetch(Shared slot, Fetch how) {
        plane.fetch(slot, how), plane.fetch(slot + 2048, how, 8192), plane.advance();
    }
    INLINE void open(Shared) {}
    INLINE void decode(Shared slot, int dot, Word (&weights)[4]) {
        plane.read(slot + dot / 4 * 2048, dot % 4, weights);
    }
};
