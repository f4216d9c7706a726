// A warp's reader for each format. They take the planes that the Triton decoders take, and make the same float16.
//
// A strip is 16 rows of a matrix, and a step is 128 of its columns. `fetch` starts to copy the strip's next step into
// a slot of SLOT bytes. Once that has arrived, `open` and `decode` give the operand of each of the step's 8 dots:
// for quad g and its thread t, columns 2t and 2t + 1 of rows g and g + 8, and then the same 8 columns on.
// Before any of them decodes, so many threads of a program `fill` a table of TABLE bytes.

// Where a warp starts: at a step of a tile, counted through all tiles, and a row of that tile.
struct Start { const char* const* planes; int step, row; Shared table; };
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

// Thin planes, fetched by one instruction, and laid one after another. From plane FIRST on, they have so many BYTES of
// each row in a step. But the plane FACTORS has its word for two steps.
template <int FIRST, int FACTORS, int... BYTES>
struct Thin {
    static constexpr int PIECES = (BYTES + ...);
    const char* from;
    unsigned stride, strides;  // the next, and the sum of two

    INLINE void start(Start start) {
        int plane = FIRST - 1, row = 0, before = 0, next = 0;
        ((lane() >= next ? (plane++, row = BYTES, before = next) : 0, next += BYTES), ...);
        bool halved = FACTORS && plane == FACTORS;
        from = start.planes[plane] + (Wide(start.step >> halved) * 64 + start.row) * row + 16 * (lane() - before);
        stride = halved && start.step % 2 == 0 ? 0 : 64 * row, strides = halved ? 64 * row : 128 * row;
        if (FACTORS) strides = opaque(strides);
    }

    INLINE void fetch(Shared to, Fetch how) {
        copy_16_bytes(to + 16 * lane(), from, how.policy, how.wanted & lane() < PIECES);
        from += stride, stride = strides - stride;
    }
};

// The usual thin planes: the scales, and perhaps the factors, and then a high bit for each code.
template <int... LATER>
struct Scales : Thin<1, sizeof...(LATER) ? 2 : 0, 8, LATER...> {
    // Of the quad's first or second row.
    static INLINE void scales(Shared at, int row, Word (&words)[2]) {
        load_words(at + lane() / 4 * 8 + row * 64, words);
    }
    static INLINE Word factors(Shared at, int row) { return load_word(at + 128 + lane() / 4 * 4 + row * 32); }
    static INLINE Word high_bits(Shared at, int row) { return load_word(at + 192 + 4 * lane() + row * 128); }
};

// A reader that keeps no table in shared memory.
struct Tableless {
    static constexpr int TABLE = 0;
    static INLINE void fill(Shared, const char* const*, int) {}
};

// Both halves, moved up by so many bits, or down if that is negative.
INLINE Word raised(Word halves, int rise) { return rise < 0 ? halves >> -rise : halves << rise; }

// A field from bit `at` in the mantissa of this power of two is its own number, once the power is taken away.
INLINE Word power_for(int at) { return (25 - at << 10) * 0x10001u; }
INLINE Word less_power(Word biased, int at, int zero) {
    return add2(biased, power_for(at) | (0x8000 | zero << at) * 0x10001u);
}
INLINE Word field(Word halves, int at, int bits) {
    return less_power(onto(halves, ((1 << bits) - 1 << at) * 0x10001u, power_for(at)), at, 0);
}

// The lower or upper bytes of two words, less `zero`. A byte in the mantissa of 1024 is its own number.
INLINE Word octets(Word words, int upper, int zero) {
    Word exponents = 0x64646464 + threadIdx.y;  // a constant would be moved into a register again for each use
    return add2(__byte_perm(words, exponents, upper ? 0x4341 : 0x4240), (0xe400 + zero) * 0x10001u);
}

// Q4_K, and with HIGH Q5_K: see `_subnormal_planes` in linear.py.
template <class Rest>
struct Subnormal : Tableless {
    static constexpr bool HIGH = Rest::PIECES > 12;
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
            if (HIGH) high[row] = Rest::high_bits(slot + 1024, row);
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
            if (HIGH) code = onto(raised(high[i % 2], at + 4 - (2 * dot + i / 2)), 0x00100010 << at, code);
            Word scale = twice(scales[i % 2][group / 2], group % 2);
            weights[i] = fma2(code, scale, twice(minimums[i % 2][group / 2], group % 2));
        }
    }
};

using Q4_K = Subnormal<Scales<4>>;
using Q5_K = Subnormal<Scales<4, 16>>;

struct Q2_K : Tableless {
    static constexpr int SLOT = 768;
    Plane<32> plane;
    Scales<4> rest;
    Word codes[4], scales[2][4], minimums[2][4];

    INLINE void start(Start at) { plane.start(at.planes[0], at), rest.start(at); }
    INLINE void fetch(Shared slot, Fetch how) { plane.fetch(slot, how), plane.advance(), rest.fetch(slot + 512, how); }

    INLINE void open(Shared slot) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            Word bytes[2], factors = rest.factors(slot + 512, row);
            rest.scales(slot + 512, row, bytes);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                Word nibbles = bytes[i % 2] >> i / 2 * 8;
                scales[row][i] = mul2(field(nibbles, 0, 4), twice(factors, 0));
                minimums[row][i] = mul2(field(nibbles, 4, 4), neg2(twice(factors, 1)));
            }
        }
        plane.read(slot, 0, codes);
    }

    INLINE void decode(Shared, int dot, Word (&weights)[4]) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Word scale = twice(scales[i % 2][dot / 2], dot % 2), minimum = twice(minimums[i % 2][dot / 2], dot % 2);
            weights[i] = fma2(field(codes[i] >> dot / 4 * 8, dot % 4 * 2, 2), scale, minimum);
        }
    }
};

// The scales of a row's 8 dots in Q3_K and Q6_K.
INLINE void signed_scales(Shared at, int row, Word (&scales)[4]) {
    Word bytes[2], factor = twice(Scales<4>::factors(at, row), 0);
    Scales<4>::scales(at, row, bytes);
#pragma unroll
    for (int i = 0; i < 4; i++) scales[i] = mul2(octets(bytes[i % 2], i / 2, 128), factor);
}

struct Q3_K : Tableless {
    static constexpr int SLOT = 1024;
    Plane<32> plane;
    Scales<4, 16> rest;
    Word low[4], high[2], scales[2][4];

    INLINE void start(Start at) { plane.start(at.planes[0], at), rest.start(at); }
    INLINE void fetch(Shared slot, Fetch how) { plane.fetch(slot, how), plane.advance(), rest.fetch(slot + 512, how); }

    INLINE void open(Shared slot) {
#pragma unroll
        for (int row = 0; row < 2; row++)
            signed_scales(slot + 512, row, scales[row]), high[row] = rest.high_bits(slot + 512, row);
        plane.read(slot, 0, low);
    }

    INLINE void decode(Shared, int dot, Word (&weights)[4]) {
        int at = dot % 4 * 2;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Word code = onto(low[i] >> dot / 4 * 8, 0x00030003 << at, power_for(at));
            code = onto(raised(high[i % 2], at + 2 - (2 * dot + i / 2)), 0x00040004 << at, code);
            weights[i] = mul2(less_power(code, at, 4), twice(scales[i % 2][dot / 2], dot % 2));
        }
    }
};

struct Q6_K : Tableless {
    static constexpr int SLOT = 1792;
    Plane<64> lower;
    Plane<32> upper;
    Scales<4> rest;
    Word low[2][4], high[4], scales[2][4];

    INLINE void start(Start at) { lower.start(at.planes[0], at), upper.start(at.planes[3], at), rest.start(at); }

    INLINE void fetch(Shared slot, Fetch how) {
        lower.fetch(slot, how), upper.fetch(slot + 1024, how), rest.fetch(slot + 1536, how);
        lower.advance(), upper.advance();
    }

    INLINE void open(Shared slot) {
        signed_scales(slot + 1536, 0, scales[0]), signed_scales(slot + 1536, 1, scales[1]);
        lower.read(slot, 0, low[0]), lower.read(slot, 1, low[1]), upper.read(slot + 1024, 0, high);
    }

    // Dots four apart have their codes a byte apart in both planes, so they are put together at once.
    INLINE void decode(Shared, int dot, Word (&weights)[4]) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Word nibbles = low[dot % 2][i] >> dot / 2 % 2 * 4 & 0x0f0f0f0f;
            Word bytes = onto(raised(high[i], 4 - dot % 4 * 2), 0x30303030, nibbles);
            weights[i] = mul2(octets(bytes, dot / 4, 32), twice(scales[i % 2][dot / 2], dot % 2));
        }
    }
};

struct Q8_0 : Tableless {
    static constexpr int SLOT = 2176;
    Plane<128> plane;
    Scales<> rest;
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

// A nibble picks one of the 16 bytes of A to D, which is its level plus 128: see `_lookup_ptx` in levels.py.
template <Word A, Word B, Word C, Word D>
struct Levels : Tableless {
    static constexpr int SLOT = 1152;
    Plane<64> plane;
    Scales<> rest;
    Word codes[2][4], scales[2][2];

    INLINE void start(Start at) { plane.start(at.planes[0], at), rest.start(at); }
    INLINE void fetch(Shared slot, Fetch how) { plane.fetch(slot, how), plane.advance(), rest.fetch(slot + 1024, how); }

    INLINE void open(Shared slot) {
        rest.scales(slot + 1024, 0, scales[0]), rest.scales(slot + 1024, 1, scales[1]);
        plane.read(slot, 0, codes[0]), plane.read(slot, 1, codes[1]);
    }

    // Dots two apart have their codes in the same bytes, so they are looked up at once.
    INLINE void decode(Shared, int dot, Word (&weights)[4]) {
        int group = dot / 2;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Word nibbles = permute(codes[dot % 2][i], 0, dot / 4 ? 0x31 : 0x20), index = nibbles & 0x7777;
            Word bytes = permute(permute(A, B, index), permute(C, D, index), onto(nibbles >> 1, 0x4444, 0x3210));
            weights[i] = mul2(octets(bytes, group % 2, 128), twice(scales[i % 2][group / 2], group % 2));
        }
    }
};

// See minifloats.py for where a word has its four codes.
struct NVFP4 : Tableless {
    static constexpr int SLOT = 1152;
    Plane<64> plane;
    Scales<> rest;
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
            Word moved = sign == magnitude ? codes[dot % 2][i] << sign : (codes[dot % 2][i] & mask) * factor;
            weights[i] = mul2(moved & 0x8e008e00, twice(scales[i % 2][dot / 2], dot % 2));
        }
    }
};

// Its plane has steps of 64 columns.
struct F16 : Tableless {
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
