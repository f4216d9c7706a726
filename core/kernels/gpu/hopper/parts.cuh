// What a matmul knows of its matrix, and of the next. The structures are those of `jobs.py`.
//
// The launcher defines FORMATS, which names a reader for each part of the matrix.

struct Part {
    const char* planes[6];
    int first_output, outputs;
    int first_program;
    int strips, pairs;  // of each program, and how many of its warps take two
    float scale;
};

// The first bytes of each segment of each tile, in one plane of the matrix that comes next.
struct Ahead {
    const char* plane;
    int tiles, tile_bytes, segments, segment_bytes, bytes;
};

template <class... Formats>
struct Parts {
    static INLINE int of_program(const Part (&parts)[4], int program) {
        int index = 0;
#pragma unroll
        for (int later = 1; later < sizeof...(Formats); later++) index += program >= parts[later].first_program;
        return index;
    }

    static INLINE void fill_table(int index, const Part& part, Shared table, int threads) {
        int own = 0;
        ((own++ == index ? Formats::fill(table, part.planes, threads) : void()), ...);
    }
};

// While this kernel ends and small ones run, the memory would have nothing to do.
INLINE void prefetch_next_matrix(const Ahead (&planes)[8], int own, int programs) {
    const Ahead& ahead = planes[lane() % 8];
#pragma unroll 1
    for (unsigned piece = own + lane() / 8 * programs; piece < ahead.tiles * ahead.segments; piece += 4 * programs) {
        int start = piece % ahead.segments * ahead.segment_bytes;
        const char* tile = ahead.plane + Wide(piece / ahead.segments) * ahead.tile_bytes;
        prefetch(tile + start, min(ahead.bytes, ahead.tile_bytes - start));
    }
    __syncwarp();
}
