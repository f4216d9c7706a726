// The readers of the IQ2 and IQ3 formats, whose planes grids.py describes.
//
// The grid lies in shared memory, with each magnitude as a subnormal float16. Every point is there several times, so
// that lanes which look up different points do not meet in a bank.

// POINTS of WIDTH magnitudes, each repeated over STRIDE bytes. Rest is the thin planes after the indices.
template <int WIDTH, int POINTS, int STRIDE, class Rest>
struct Grid {
    static constexpr bool HIGH = POINTS > 256;
    static constexpr int TABLE = POINTS * STRIDE, INDICES = 128 / WIDTH;
    static constexpr int SIGNS = 16 * INDICES, ODDS = SIGNS + 256, FACTORS = ODDS + 64, HIGH_BITS = FACTORS + 64;
    static constexpr int SLOT = SIGNS + 16 * Rest::PIECES;
    Thin<0, 0, INDICES> low;
    Rest rest;
    Shared copy;  // of the first point, that this lane reads
    Word picks[2];  // STRIDE, in the byte where a word has this lane's index for dots 0 to 3, and for the others
    Word signs[4], scales[2][4];

    static INLINE void fill(Shared table, const char* const* planes, int threads) {
        const Word* grid = reinterpret_cast<const Word*>(planes[4 + HIGH]);
#pragma unroll 2
        for (int point = threadIdx.x; point < POINTS; point += threads) {
            Word halves[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                halves[i] = permute(__ldg(grid + (WIDTH == 8 ? 2 * point + i / 2 : point)), 0, i % 2 ? 0x4342 : 0x4140);
#pragma unroll
            for (int i = 0; i < STRIDE; i += 16)
                store_words(table + point * STRIDE + (i + 16 * lane()) % STRIDE, halves);
        }
    }

    INLINE void start(Start at, int within, int half) {
        low.start(at), rest.start(at);
        copy = opaque(at.table + within % STRIDE);
        picks[0] = opaque(STRIDE << 16 * half), picks[1] = opaque(STRIDE << 16 * half + 8);
    }

    INLINE void fetch(Shared slot, Fetch how) { low.fetch(slot, how), rest.fetch(slot + SIGNS, how); }

    INLINE void open_signs_and_scales(Shared slot) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Word bytes = load_half_word(slot + SIGNS + lane() / 4 * 16 + lane() % 4 * 2 + i % 2 * 128 + i / 2 * 8);
            signs[i] = permute(bytes, 0, 0x1404);
        }
#pragma unroll
        for (int row = 0; row < 2; row++) {
            Shared own = slot + lane() / 4 * 4 + row * 32;
            Word nibbles = load_word(own + ODDS), factor = twice(load_word(own + FACTORS), 0);
#pragma unroll
            for (int i = 0; i < 4; i++) {  // from 1024 + n, or 64 + n, to 2n + 1
                Word biased = onto(nibbles >> i / 2 * 8, 0x000f000f << i % 2 * 4, power_for(i % 2 * 4));
                scales[row][i] = mul2(fma2(biased, 0x40004000, i % 2 ? 0xd7f0d7f0 : 0xe7ffe7ff), factor);
            }
        }
    }

    // Any bits at all give a place in the table, since a warp that only makes up its group decodes rubbish.
    INLINE Shared point(Word indices, Word high, int dot) const {
        Shared first = copy + (high & POINTS / 256 - 1 << 2 * dot) * (256 * STRIDE >> 2 * dot);
        return add_products(indices, picks[dot / 4], first);
    }

    INLINE void sign_and_scale(int dot, Word (&weights)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Word values = onto(signs[i] << 7 - dot, 0x80008000, weights[i]);
            weights[i] = mul2(values, twice(scales[i % 2][dot / 2], dot % 2));
        }
    }
};

// A point is one row of a fragment. So each lane names one, and a single load gathers a dot's whole operand.
template <int POINTS, int STRIDE, int... HIGH_ROW>
struct Eights : Grid<8, POINTS, STRIDE, Thin<1, 3, 16, 4, 4, HIGH_ROW...>> {
    Word indices[4], high = 0;

    INLINE void start(Start at) { Eights::Grid::start(at, 16 * lane(), lane() / 16); }

    INLINE void open(Shared slot) {
        load_words(slot + lane() % 16 * 16, indices);
        if (Eights::HIGH) high = load_half_word(slot + Eights::HIGH_BITS + lane() % 16 * 4 + lane() / 16 * 2);
        this->open_signs_and_scales(slot);
    }

    INLINE void decode(Shared, int dot, Word (&weights)[4]) {
        load_fragments(this->point(indices[dot % 4], high, dot), weights);
        this->sign_and_scale(dot, weights);
    }
};

// Two threads of a quad take one half of a point each.
template <int POINTS, int... HIGH_ROW>
struct Fours : Grid<4, POINTS, 128, Thin<1, 3, 16, 4, 4, HIGH_ROW...>> {
    Word indices[2][2][4], high[4] = {};

    INLINE void start(Start at) { Fours::Grid::start(at, 4 * lane(), lane() / 2 % 2); }

    INLINE void open(Shared slot) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = lane() / 4 + i % 2 * 8;
            load_words(slot + 32 * row + i / 2 * 16, indices[i % 2][i / 2]);
            if (Fours::HIGH) high[i] = load_half_word(slot + Fours::HIGH_BITS + 8 * row + i / 2 * 4 + (lane() & 2));
        }
        this->open_signs_and_scales(slot);
    }

    INLINE void decode(Shared, int dot, Word (&weights)[4]) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            weights[i] = load_word(this->point(indices[i % 2][dot / 2 % 2][dot % 2 * 2 + i / 2], high[i], dot));
        this->sign_and_scale(dot, weights);
    }
};

using IQ2_XXS = Eights<256, 128>;
using IQ2_XS = Eights<512, 128, 4>;
using IQ2_S = Eights<1024, 64, 4>;
using IQ3_XXS = Fours<256>;
using IQ3_S = Fours<512, 8>;
