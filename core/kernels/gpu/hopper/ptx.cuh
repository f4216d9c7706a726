// The instructions that C++ has no word for. No header is included, so that NVRTC alone can compile this.

using Word = unsigned;     // 32 bits; in arithmetic, a pair of float16
using Shared = unsigned;   // an address in shared memory
using Wide = unsigned long long;

#define INLINE __device__ __forceinline__

struct alignas(64) TensorMap { char bytes[128]; };

INLINE int lane() { return threadIdx.x % 32; }

// The same value, of which the compiler knows nothing. So it keeps it in a register, and does not compute it again.
INLINE unsigned opaque(unsigned value) { return __shfl_sync(~0u, value, lane()); }

// Likewise, so that constant offsets from it cost no instruction.
template <class T>
INLINE T* opaque(T* address) {
    asm("" : "+l"(address));
    return address;
}

// A value that all lanes have. The compiler then knows that no branch on it parts them.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// For numbers under 2 ** 20, in far fewer instructions than a division of integers.
INLINE int small_quotient(int count, int size) { return int(__fdividef(count + 0.5f, size)); }

// Pairs of float16. Each operation rounds once, and none is fused with another.

INLINE Word add2(Word a, Word b) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE Word mul2(Word a, Word b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE Word fma2(Word a, Word b, Word c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

INLINE Word neg2(Word a) {
    asm("neg.f16x2 %0, %0;" : "+r"(a));
    return a;
}

// The lower or upper half of a pair, twice. The instruction that reads it does this for free.
INLINE Word twice(Word pair, int upper) {
    if (upper) asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
    else asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
    return pair;
}

// bits & mask | base, in one instruction.
INLINE Word onto(Word bits, Word mask, Word base) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(base));
    return bits;
}

// Four of the eight bytes of two words, by the low nibbles of `picks`, which must be under 8.
INLINE Word permute(Word lower, Word upper, Word picks) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(lower) : "r"(upper), "r"(picks));
    return lower;
}

// base plus the products of the bytes of two words.
INLINE Word add_products(Word a, Word b, Word base) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(base) : "r"(a), "r"(b));
    return base;
}

// Launches that overlap: see `await_inputs` in launch.py.

INLINE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Copies from global memory.

INLINE Wide read_once_policy() {
    Wide policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

// No part of `to` may be known to be the same for all lanes: with a policy, ptxas then emits an illegal instruction.
INLINE void copy_16_bytes(Shared to, const char* from, Wide policy, bool wanted) {
    asm volatile("{.reg .pred on; setp.ne.b32 on, %3, 0; "
                 "@on cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;}"
                 ::"r"(to), "l"(from), "l"(policy), "r"(int(wanted)) : "memory");
}

INLINE void copy_16_bytes(Shared to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

INLINE void copy_box(Shared to, const TensorMap& map, int column, int row, Shared barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

INLINE void copy_bytes(Shared to, const char* from, int bytes, Shared barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// The same for bytes that the cache need not keep.
INLINE void copy_bytes_once(Shared to, const void* from, int bytes, Shared barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(read_once_policy()) : "memory");
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

INLINE void prefetch(const char* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Barriers.

// As __syncthreads, for only so many threads.
INLINE void meet(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// Orders ordinary accesses to shared memory before those of the copy engine. A barrier alone does not.
INLINE void fence_for_boxes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void init_barrier(Shared barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
    fence_for_boxes();
}

INLINE void arrive(Shared barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void arrive_and_expect(Shared barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void await_phase(Shared barrier, int parity) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
                 ::"r"(barrier), "r"(parity) : "memory");
}

INLINE bool has_passed(Shared barrier, int parity) {
    int passed;
    asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, done;}"
                 : "=r"(passed) : "r"(barrier), "r"(parity) : "memory");
    return passed;
}

// Shared memory.

INLINE void store_word(Shared at, Word word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(word) : "memory");
}

INLINE void store_words(Shared at, const Word (&words)[4]) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"r"(at), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

INLINE Word load_half_word(Shared at) {
    Word word;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(at) : "memory");
    return word;
}

INLINE Word load_word(Shared at) {
    Word word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(at) : "memory");
    return word;
}

INLINE void load_words(Shared at, Word (&words)[2]) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(at) : "memory");
}

INLINE void load_words(Shared at, Word (&words)[4]) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(at) : "memory");
}

INLINE void load_fragments(Shared at, Word (&words)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(at) : "memory");
}

// Dots of 16 columns. Each warp gives 16 rows of weights, and a thread has four sums for every 8 rows of input.

INLINE void warp_dot(float* sums, const Word (&weights)[4], Word early, Word late) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(early), "r"(late));
}

// The same for 8 columns of TF32, which are the upper 19 bits of each word.
INLINE void float_dot(float* sums, const Word (&left)[4], const Word (&right)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(descriptor)

// By four warps together, and asynchronous. The inputs lie in rows of 128 bytes, swizzled as `copy_box` leaves them.
template <int COUNT>
INLINE void group_dot(float* sums, const Word (&weights)[4], Shared inputs, int further) {
    Wide descriptor = Wide(0x40000040) << 32 | (inputs >> 4) + 0x10000 + further / 16;
    if constexpr (COUNT >= 128) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_32 ", " NEXT_32 "}, "
                     "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                     : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48) : OPERANDS);
    } else if constexpr (COUNT >= 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32 "}, "
                     "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;" : SUMS_16(0), SUMS_16(16) : OPERANDS);
        group_dot<COUNT - 64>(sums + 32, weights, inputs, further + 64 * 128);
    } else if constexpr (COUNT >= 32) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, "
                     "%11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;" : SUMS_16(0) : OPERANDS);
        group_dot<COUNT - 32>(sums + 16, weights, inputs, further + 32 * 128);
    } else if constexpr (COUNT == 16) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, "
                     "{%8, %9, %10, %11}, %12, 1, 1, 1, 0;" : SUMS_4(0), SUMS_4(4) : OPERANDS);
    }
}

// By a group of four warps: from here on, each thread has so many registers.
template <int COUNT>
INLINE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

INLINE void begin_dots() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_dots() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void await_dots() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving the making or the use of a value past the fences and waits around this.
INLINE void pin(Word& word) { asm volatile("" : "+r"(word)::"memory"); }
INLINE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
