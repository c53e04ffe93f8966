/* The routines that an export may call. library.py says how they are chosen and named. */

//: LANES
/* The floats in one of the processor's vectors. With 1, the code is plain C. */
#ifndef @LANES
#if !defined(__clang__) && (!defined(__GNUC__) || __GNUC__ < 9)
#define @LANES 1
#elif defined(__AVX512F__)
#define @LANES 16
#elif defined(__AVX2__)
#define @LANES 8
#elif (defined(__SSE2__) && __FLT_EVAL_METHOD__ != 2) || defined(__aarch64__) || defined(__wasm_simd128__)
#define @LANES 4
#else
#define @LANES 1
#endif
#endif

//: LANES_$
#define @LANES_$ (@LANES < $ ? @LANES : $)

//: ALIGNED
#if @LANES > 1
#define @ALIGNED __attribute__((aligned(4 * @LANES)))
#else
#define @ALIGNED
#endif

//: INLINE
#if defined(__GNUC__)
#define @INLINE static inline __attribute__((always_inline, unused))
#else
#define @INLINE static inline
#endif

//: APART
#if defined(__GNUC__)
#define @APART static __attribute__((noinline))
#else
#define @APART static
#endif

//: ROLLED
#if defined(__clang__)
#define @ROLLED _Pragma("nounroll")
#elif defined(__GNUC__) && __GNUC__ >= 8
#define @ROLLED _Pragma("GCC unroll 1")
#else
#define @ROLLED
#endif

//: UNROLL
#if defined(__clang__)
#define @UNROLL _Pragma("unroll")
#elif defined(__GNUC__) && __GNUC__ >= 8
#define @UNROLL _Pragma("GCC unroll 32")
#else
#define @UNROLL
#endif

//: floats_$
#if @LANES_$ > 1
typedef float @floats_$ __attribute__((vector_size(4 * @LANES_$)));
#else
typedef float @floats_$;
#endif

//: bits_$
#if @LANES_$ > 1
typedef uint32_t @bits_$ __attribute__((vector_size(4 * @LANES_$)));
#else
typedef uint32_t @bits_$;
#endif

//: MASK_$
#if @LANES_$ > 1
#define @MASK_$(comparison) ((@bits_$)(comparison))
#else
#define @MASK_$(comparison) ((comparison) ? 0xffffffffu : 0u)
#endif

//: to_bits_$
@INLINE @bits_$ @to_bits_$(@floats_$ x) {
    @bits_$ result;
    memcpy(&result, &x, sizeof result);
    return result;
}

//: from_bits_$
@INLINE @floats_$ @from_bits_$(@bits_$ x) {
    @floats_$ result;
    memcpy(&result, &x, sizeof result);
    return result;
}

//: to_floats_$
/* Converts signed integers. */
@INLINE @floats_$ @to_floats_$(@bits_$ x) {
#if @LANES_$ > 1
    typedef int32_t integers __attribute__((vector_size(sizeof x)));
    return __builtin_convertvector((integers)x, @floats_$);
#else
    return (float)(int32_t)x;
#endif
}

//: splat_bits_$
@INLINE @bits_$ @splat_bits_$(uint32_t x) {
    const @bits_$ zeros = {0};
    return zeros + x;
}

//: splat_$
@INLINE @floats_$ @splat_$(float x) {
    const @floats_$ zeros = {0};
    return x - zeros;
}

//: select_$
@INLINE @floats_$ @select_$(@bits_$ mask, @floats_$ a, @floats_$ b) {
#if @LANES_$ > 1
    return (@floats_$)((mask & (@bits_$)a) | (~mask & (@bits_$)b));
#else
    return mask ? a : b;
#endif
}

//: load_$
@INLINE @floats_$ @load_$(const float *from) {
#if @LANES_$ > 1
    typedef @floats_$ unaligned __attribute__((aligned(4)));
    return *(const unaligned *)from;
#else
    return *from;
#endif
}

//: store_$
@INLINE void @store_$(float *to, @floats_$ x) {
#if @LANES_$ > 1
    typedef @floats_$ unaligned __attribute__((aligned(4)));
    *(unaligned *)to = x;
#else
    *to = x;
#endif
}

//: load_bits_$
@INLINE @bits_$ @load_bits_$(const uint32_t *from) {
#if @LANES_$ > 1
    typedef @bits_$ unaligned __attribute__((aligned(4)));
    return *(const unaligned *)from;
#else
    return *from;
#endif
}

//: load_strided_$
@INLINE @floats_$ @load_strided_$(const float *from, ptrdiff_t stride) {
    float lanes[@LANES_$];
    @UNROLL for (int k = 0; k < @LANES_$; ++k) lanes[k] = from[k * stride];
    return @load_$(lanes);
}

//: store_strided_$
@INLINE void @store_strided_$(float *to, ptrdiff_t stride, @floats_$ x) {
    float lanes[@LANES_$];
    @store_$(lanes, x);
    for (int k = 0; k < @LANES_$; ++k) to[k * stride] = lanes[k];
}

//: wrap
@INLINE ptrdiff_t @wrap(ptrdiff_t at, ptrdiff_t size) { return at < size ? at : at - size; }

//: load_ring_$
@INLINE @floats_$ @load_ring_$(const float *ring, ptrdiff_t size, ptrdiff_t at, ptrdiff_t stride) {
    float lanes[@LANES_$];
    if (stride == 1 && @wrap(at, size) <= size - @LANES_$) return @load_$(ring + @wrap(at, size));
    for (int k = 0; k < @LANES_$; ++k) lanes[k] = ring[@wrap(at + k * stride, size)];
    return @load_$(lanes);
}

//: store_ring_$
@INLINE void @store_ring_$(float *ring, ptrdiff_t size, ptrdiff_t at, ptrdiff_t stride, @floats_$ x) {
    float lanes[@LANES_$];
    if (stride == 1 && @wrap(at, size) <= size - @LANES_$) {
        @store_$(ring + @wrap(at, size), x);
        return;
    }
    @store_$(lanes, x);
    for (int k = 0; k < @LANES_$; ++k) ring[@wrap(at + k * stride, size)] = lanes[k];
}

//: map_$
@INLINE @floats_$ @map_$(float (*function)(float), @floats_$ x) {
    float lanes[@LANES_$];
    @store_$(lanes, x);
    for (int k = 0; k < @LANES_$; ++k) lanes[k] = function(lanes[k]);
    return @load_$(lanes);
}

//: zip_$
@INLINE @floats_$ @zip_$(float (*function)(float, float), @floats_$ x, @floats_$ y) {
    float lanes[@LANES_$], others[@LANES_$];
    @store_$(lanes, x);
    @store_$(others, y);
    for (int k = 0; k < @LANES_$; ++k) lanes[k] = function(lanes[k], others[k]);
    return @load_$(lanes);
}

//: without_first_$
/* Puts zeros into the lanes that the vector before has covered. */
@INLINE @floats_$ @without_first_$(@floats_$ x, ptrdiff_t count) {
    static const float places[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return @select_$(@MASK_$(@load_$(places) < (float)count), @splat_$(0.0f), x);
}

//: sum_of_lanes_$
@INLINE float @sum_of_lanes_$(@floats_$ x) {
    float lanes[@LANES_$];
    @store_$(lanes, x);
#if @LANES_$ > 8
    @store_8(lanes, @load_8(lanes) + @load_8(lanes + 8));
#endif
#if @LANES_$ > 4
    @store_4(lanes, @load_4(lanes) + @load_4(lanes + 4));
#endif
#if @LANES_$ > 1
    lanes[0] = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
#endif
    return lanes[0];
}

//: max_of_lanes_$
@INLINE float @max_of_lanes_$(@floats_$ x) {
    float lanes[@LANES_$];
    @store_$(lanes, x);
    for (int k = 1; k < @LANES_$; ++k) lanes[0] = @maximum_1(lanes[0], lanes[k]);
    return lanes[0];
}

//: abs_$
@INLINE @floats_$ @abs_$(@floats_$ x) { return @from_bits_$(@to_bits_$(x) & 0x7fffffffu); }

//: maximum_$
@INLINE @floats_$ @maximum_$(@floats_$ a, @floats_$ b) {
    return @select_$(@MASK_$(a > b) | @MASK_$(a != a), a, b);
}

//: minimum_$
@INLINE @floats_$ @minimum_$(@floats_$ a, @floats_$ b) {
    return @select_$(@MASK_$(a < b) | @MASK_$(a != a), a, b);
}

//: sqrt_$
/* The C library would set errno for a negative number. */
@INLINE @floats_$ @sqrt_$(@floats_$ x) {
    return @map_$(sqrtf, @select_$(@MASK_$(x < 0.0f), @splat_$(NAN), x));
}

//: sign_of_$
@INLINE @floats_$ @sign_of_$(@floats_$ x) {
    return @from_bits_$((@to_bits_$(x) & 0x80000000u) | 0x3f800000u);
}

//: tanh_$
/* A rational function by Estrin's scheme. Its error is under 4e-7, and it never passes 1. */
@INLINE @floats_$ @tanh_$(@floats_$ x) {
    const @floats_$ x2 = x * x, x4 = x2 * x2;
    const @floats_$ above = (1.34197524e-08f * x4 + (2.06612131e-05f * x2 + 0.00349899312f)) * x4
        + (0.133839771f * x2 + 1.0f);
    const @floats_$ below = (7.80470089e-07f * x4 + (0.00032910335f * x2 + 0.0258901957f)) * x4
        + (0.46717298f * x2 + 1.0f);
    return @select_$(@MASK_$(x2 > 60.0f), @sign_of_$(x), x * above / below);
}

//: erf_$
@INLINE @floats_$ @erf_$(@floats_$ x) {
    const @floats_$ x2 = x * x, x4 = x2 * x2;
    const @floats_$ above = ((1.98987959e-06f * x2 + 0.000283824193f) * x4
        + (0.00385641865f * x2 + 0.0530194826f)) * x4 + (0.192935348f * x2 + 1.12837923f);
    const @floats_$ below = ((3.74130468e-05f * x2 + 0.0011787595f) * x4
        + (0.015153937f * x2 + 0.115096271f)) * x4 + (0.504317343f * x2 + 1.0f);
    const @floats_$ y = x * above / below;
    return @select_$(@MASK_$(x2 > 16.0f) | @MASK_$(y * y > 1.0f), @sign_of_$(x), y);
}

//: nearest_$
/* Rounds to signed integers. Adding 1.5 * 2^23 leaves those in the lowest bits. */
@INLINE @bits_$ @nearest_$(@floats_$ x) { return @to_bits_$(x + 12582912.0f) - 0x4b400000u; }

//: power_of_two_$
@INLINE @floats_$ @power_of_two_$(@bits_$ n) { return @from_bits_$((n + 127u) << 23); }

//: sigmoid_$
/* With exp(-x) = 2^n (q + r p) / (q - r p), it is also right relative to a tiny result. */
@INLINE @floats_$ @sigmoid_$(@floats_$ x) {
    const @floats_$ exponent = x * -1.44269504f;
    const @bits_$ n = @nearest_$(exponent);
    const @floats_$ r = x * -1.44269504f - @to_floats_$(n), r2 = r * r;
    const @floats_$ p = 0.00277520543f * r2 + 0.34657359f, q = 0.0480453014f * r2 + 1.0f;
    const @floats_$ above = q - r * p;
    const @floats_$ y = above / ((q + r * p) * @power_of_two_$(n) + above);
    return @select_$(@MASK_$(x * x > 7500.0f), @sign_of_$(x) * 0.5f + 0.5f, y);
}

//: small_expm1_$
/* Is exact for |x| < 0.35. */
@INLINE @floats_$ @small_expm1_$(@floats_$ x) {
    const @floats_$ x2 = x * x;
    return (((x * (1.0f / 5040) + 1.0f / 720) * x2 + (x * (1.0f / 120) + 1.0f / 24)) * x2
        + (x * (1.0f / 6) + 0.5f)) * x2 + x;
}

//: exp_$
@INLINE @floats_$ @exp_$(@floats_$ x) {
    x = @select_$(@MASK_$(x * x > 11025.0f), @sign_of_$(x) * 105.0f, x);
    const @bits_$ n = @nearest_$(x * 1.44269504f), half = @nearest_$(x * 0.72134752f);
    const @floats_$ whole = @to_floats_$(n);
    const @floats_$ rest = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
    return (@small_expm1_$(rest) + 1.0f) * @power_of_two_$(half) * @power_of_two_$(n - half);
}

//: expm1_$
@INLINE @floats_$ @expm1_$(@floats_$ x) {
    return @select_$(@MASK_$(x * x < 0.12f), @small_expm1_$(x), @exp_$(x) - 1.0f);
}

//: log_$
/* With x = m 2^e and m near 1, log(m) = 2 atanh((m - 1) / (m + 1)). */
@INLINE @floats_$ @log_$(@floats_$ x) {
    const @bits_$ is_subnormal = @MASK_$(x < 1.17549435e-38f);
    const @bits_$ bits = @to_bits_$(@select_$(is_subnormal, x * 8388608.0f, x)) + 0x004afb0du;
    const @floats_$ e = @to_floats_$((bits >> 23) - 127u - (is_subnormal & 23u));
    const @floats_$ m = @from_bits_$((bits & 0x007fffffu) + 0x3f3504f3u);
    const @floats_$ s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
    const @floats_$ rest = s * ((((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 0.4f) * s2 + 2.0f / 3) * s2 + 2.0f);
    @floats_$ y = e * 0.693359375f + (rest - e * 2.12194440e-4f);
    y = @select_$(@MASK_$(x <= 3.40282347e38f), y, x);
    return @select_$(@MASK_$(x <= 0.0f), @select_$(@MASK_$(x < 0.0f), @splat_$(NAN), @splat_$(-INFINITY)), y);
}

//: log1p_$
/* The logarithm of the rounded sum, corrected by what the rounding lost. */
@INLINE @floats_$ @log1p_$(@floats_$ x) {
    const @floats_$ rounded = x + 1.0f, lost = (x - (rounded - 1.0f)) / rounded;
    return @log_$(rounded) + @select_$(@MASK_$(@abs_$(lost) < 1.0f), lost, @splat_$(0.0f));
}

//: to_integer
@INLINE int64_t @to_integer(double x) {
    return x >= -9223372036854775808.0 && x < 9223372036854775808.0 ? (int64_t)x : INT64_MIN;
}

//: floor_divide
@INLINE int64_t @floor_divide(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

//: flipped_$
/* Negates the lanes in whose words one bit is set. */
@INLINE @floats_$ @flipped_$(@floats_$ x, @bits_$ words, ptrdiff_t bit) {
    return @from_bits_$(@to_bits_$(x) ^ ((words << (uint32_t)(31 - bit)) & 0x80000000u));
}

//: count_ones_$
@INLINE @bits_$ @count_ones_$(@bits_$ x) {
#if defined(__GNUC__) && (@LANES_$ == 1 ? defined(__POPCNT__) : defined(__AVX512VPOPCNTDQ__) && defined(__clang__))
    uint32_t lanes[@LANES_$];
    memcpy(lanes, &x, sizeof x);
    @UNROLL for (int k = 0; k < @LANES_$; ++k) lanes[k] = (uint32_t)__builtin_popcount(lanes[k]);
    return @load_bits_$(lanes);
#elif @LANES_$ == 16 && defined(__AVX512VPOPCNTDQ__)
    typedef int integers __attribute__((vector_size(64)));
    return (@bits_$)__builtin_ia32_vpopcountd_v16si((integers)x);
#else
    x -= (x >> 1) & 0x55555555u;
    x = (x & 0x33333333u) + ((x >> 2) & 0x33333333u);
    return (((x + (x >> 4)) & 0x0f0f0f0fu) * 0x01010101u) >> 24;
#endif
}

//: pack_$
/* Packs [outer][channels][inner] along its channels: which are negative, and which are not zero. */
@INLINE void @pack_$(const float *x, ptrdiff_t outer, ptrdiff_t channels, ptrdiff_t inner, uint32_t *signs, uint32_t *counted) {
    const ptrdiff_t words = (channels + 31) / 32;
    for (ptrdiff_t line = 0; line < outer * words; ++line) {
        const ptrdiff_t first = line % words * 32, count = channels - first < 32 ? channels - first : 32;
        for (ptrdiff_t due = 0; due < inner; due += @LANES_$) {
            const ptrdiff_t at = due < inner - @LANES_$ ? due : inner - @LANES_$;
            @bits_$ negative = @splat_bits_$(0), present = @splat_bits_$(0);
            for (ptrdiff_t k = 0; k < count; ++k) {
                const @floats_$ value = @load_$(&x[(line / words * channels + first + k) * inner + at]);
                negative |= @MASK_$(value < 0.0f) & ((uint32_t)1 << k);
                present |= @MASK_$(value != 0.0f) & ((uint32_t)1 << k);
            }
            memcpy(&signs[line * inner + at], &negative, sizeof negative);
            if (counted) memcpy(&counted[line * inner + at], &present, sizeof present);
        }
    }
}

//: sort_key
/* Returns integers in the same order. The two zeros are equal, and NaN is the largest. */
@INLINE int64_t @sort_key(double x) {
    int64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits = bits < 0 ? -(bits & INT64_MAX) : bits;
    return bits > 0x7ff0000000000000 || bits < -0x7ff0000000000000 ? INT64_MAX : bits;
}

//: swap
/* An entry is a key and then its position. The routines on entries make the choices of GNU's C++
   library, and so leave equal keys in the order that torch does. */
@INLINE void @swap(int64_t *entries, ptrdiff_t a, ptrdiff_t b) {
    const int64_t key = entries[2 * a], position = entries[2 * a + 1];
    entries[2 * a] = entries[2 * b];
    entries[2 * a + 1] = entries[2 * b + 1];
    entries[2 * b] = key;
    entries[2 * b + 1] = position;
}

//: precedes
@INLINE int @precedes(const int64_t *entries, ptrdiff_t a, ptrdiff_t b, int stable) {
    if (stable && entries[2 * a] == entries[2 * b]) return entries[2 * a + 1] < entries[2 * b + 1];
    return entries[2 * a] < entries[2 * b];
}

//: sort_by_insertion
static void @sort_by_insertion(int64_t *entries, ptrdiff_t first, ptrdiff_t stop) {
    for (ptrdiff_t next = first + 1; next < stop; ++next)
        for (ptrdiff_t at = next; at > first && @precedes(entries, at, at - 1, 0); --at) @swap(entries, at, at - 1);
}

//: sift_down
/* Moves one entry of a heap, whose root is its largest, below all that are not smaller. */
static void @sift_down(int64_t *heap, ptrdiff_t size, ptrdiff_t at, int stable) {
    while (2 * at + 1 < size) {
        ptrdiff_t child = 2 * at + 1;
        if (child + 1 < size && !@precedes(heap, child + 1, child, stable)) ++child;
        if (@precedes(heap, child, at, stable)) return;
        @swap(heap, at, child);
        at = child;
    }
}

//: select_by_heap
/* Gathers the smallest `count` entries at the start, as a heap. */
static void @select_by_heap(int64_t *entries, ptrdiff_t count, ptrdiff_t size, int stable) {
    for (ptrdiff_t at = count / 2 - 1; at >= 0; --at) @sift_down(entries, count, at, stable);
    for (ptrdiff_t at = count; at < size; ++at) {
        if (!@precedes(entries, at, 0, stable)) continue;
        @swap(entries, 0, at);
        @sift_down(entries, count, 0, stable);
    }
}

//: sort_by_heap
static void @sort_by_heap(int64_t *entries, ptrdiff_t count, ptrdiff_t size, int stable) {
    @select_by_heap(entries, count, size, stable);
    while (--count > 0) {
        @swap(entries, 0, count);
        @sift_down(entries, count, 0, stable);
    }
}

//: partition
/* Returns a cut with no larger key before it than after it. */
static ptrdiff_t @partition(int64_t *entries, ptrdiff_t first, ptrdiff_t stop) {
    const ptrdiff_t a = first + 1, b = first + (stop - first) / 2, c = stop - 1;
    const int64_t x = entries[2 * a], y = entries[2 * b], z = entries[2 * c];
    ptrdiff_t low = first, high = stop;
    @swap(entries, first, x < y ? (y < z ? b : x < z ? c : a) : x < z ? a : y < z ? c : b);
    for (;;) {
        do ++low; while (@precedes(entries, low, first, 0));
        do --high; while (@precedes(entries, first, high, 0));
        if (low >= high) return low;
        @swap(entries, low, high);
    }
}

//: depth_limit
/* Returns after how many partitions a heap takes over. */
@INLINE int @depth_limit(ptrdiff_t size) {
    int depth = 0;
    while ((size /= 2) > 0) depth += 2;
    return depth;
}

//: introselect
/* Puts at `last` the entry that belongs there in order, with no larger key before it. */
static void @introselect(int64_t *entries, ptrdiff_t size, ptrdiff_t last) {
    ptrdiff_t first = 0, stop = size;
    for (int depth = @depth_limit(size); stop - first > 3 && depth > 0; --depth) {
        const ptrdiff_t cut = @partition(entries, first, stop);
        if (cut <= last) first = cut;
        else stop = cut;
    }
    if (stop - first > 3) {
        @select_by_heap(entries + 2 * first, last + 1 - first, stop - first, 0);
        @swap(entries, first, last);
    } else {
        @sort_by_insertion(entries, first, stop);
    }
}

//: introsort
static void @introsort(int64_t *entries, ptrdiff_t size) {
    int32_t stops[64];
    int8_t depths[64];
    int waiting = 0, depth = @depth_limit(size);
    ptrdiff_t first = 0, stop = size;
    for (;;) {
        for (; stop - first > 16 && depth > 0; stop = @partition(entries, first, stop)) {
            stops[waiting] = (int32_t)stop;
            depths[waiting++] = (int8_t)--depth;
        }
        if (stop - first > 16) @sort_by_heap(entries + 2 * first, stop - first, stop - first, 0);
        else @sort_by_insertion(entries, first, stop);
        if (waiting == 0) return;
        first = stop;
        stop = stops[--waiting];
        depth = depths[waiting];
    }
}
