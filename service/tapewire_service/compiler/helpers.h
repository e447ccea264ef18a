/* What the expressions call, in the common subset of C and CUDA C++, with no headers.
   The target defines TW_FN, and tw_exp, tw_log, tw_tanh and tw_erf for both widths. */

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

TW_FN float tw_float(u32 bits) { union { u32 u; float f; } x; x.u = bits; return x.f; }
TW_FN double tw_double(u64 bits) { union { u64 u; double f; } x; x.u = bits; return x.f; }
TW_FN u32 tw_bitsf(float value) { union { u32 u; float f; } x; x.f = value; return x.u; }
TW_FN u64 tw_bits(double value) { union { u64 u; double f; } x; x.f = value; return x.u; }
TW_FN float tw_infinityf(void) { return tw_float(0x7f800000u); }
TW_FN double tw_infinity(void) { return tw_double(0x7ff0000000000000ull); }
TW_FN i32 tw_signbitf(float x) { return (i32)(tw_bitsf(x) >> 31); }
TW_FN i32 tw_signbit(double x) { return (i32)(tw_bits(x) >> 63); }

TW_FN i64 tw_within(i64 x, i64 most) { return x < 0 ? 0 : x > most ? most : x; }

/* float16 without branches, and without float subnormals, which a GPU flushes to zero. */
TW_FN float tw_from_half(u32 half) {
    const u32 size = half & 0x7fffu;
    const u32 normal = (size << 13) + (size >= 0x7c00u ? 224u << 23 : 112u << 23);
    const u32 tiny = tw_bitsf((float)(i32)size * (1.0f / 16777216));
    return tw_float((size < 0x400u ? tiny : normal) | (half & 0x8000u) << 16);
}

TW_FN u32 tw_to_half(float value) {
    const u32 size = tw_bitsf(value) & 0x7fffffffu;
    /* Floats near 0.5 are as far apart as subnormal halves, so this addition rounds to one. */
    const u32 tiny = tw_bitsf(tw_float(size) + 0.5f) - tw_bitsf(0.5f);
    const u32 normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
    const u32 huge = size > 0x7f800000u ? 0x7e00u : 0x7c00u;
    const u32 half = size < 113u << 23 ? tiny : size < 143u << 23 ? normal : huge;
    return half | (tw_bitsf(value) >> 16 & 0x8000u);
}

TW_FN float tw_from_bfloat(u32 bits) { return tw_float(bits << 16); }

TW_FN u32 tw_to_bfloat(float value) {
    const u32 bits = tw_bitsf(value);
    return value != value ? bits >> 16 | 0x40u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

/* Rounds to odd, so that rounding again, to half, gives what rounding once would. */
TW_FN float tw_narrow(double x) {
    const float near = (float)x;
    const u32 toward_zero = tw_bitsf(near) - (fabs((double)near) > fabs(x));
    return tw_float(toward_zero | ((double)near != x));
}

/* C leaves these undefined out of range. They give what NumPy gives on x86. */
TW_FN i32 tw_to_i32(double x) { return (i32)(fabs(x) < 2147483648.0 ? x : -2147483648.0); }
TW_FN i64 tw_to_i64(double x) {
    return (i64)(fabs(x) < 9223372036854775808.0 ? x : -9223372036854775808.0);
}
TW_FN u64 tw_to_u64(double x) {
    const double top = 9223372036854775808.0;
    return x >= top ? (u64)tw_to_i64(x - top) ^ 1ull << 63 : (u64)tw_to_i64(x);
}

TW_FN i64 tw_floor_divide_i(i64 a, i64 b) {
    if (b == 0) return 0;
    if (b == -1) return (i64)(0 - (u64)a);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

TW_FN i64 tw_remainder_i(i64 a, i64 b) {
    if (b == 0 || b == -1) return 0;
    return a % b != 0 && (a < 0) != (b < 0) ? a % b + b : a % b;
}

TW_FN u64 tw_power_u(u64 base, u64 exponent) {
    u64 result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

/* Threefry-2x32 with 20 rounds (Salmon et al., 2011). A word's low half comes first. */
#define TW_MIX(r) x += y, y = (y << r | y >> (32 - r)) ^ x
#define TW_EVEN TW_MIX(13), TW_MIX(15), TW_MIX(26), TW_MIX(6)
#define TW_ODD TW_MIX(17), TW_MIX(29), TW_MIX(16), TW_MIX(24)
TW_FN u64 tw_threefry(u64 key, u64 counter) {
    const u32 a = (u32)key, b = (u32)(key >> 32), c = a ^ b ^ 0x1bd11bdau;
    u32 x = (u32)counter + a, y = (u32)(counter >> 32) + b;
    TW_EVEN, x += b, y += c + 1;
    TW_ODD, x += c, y += a + 2;
    TW_EVEN, x += a, y += b + 3;
    TW_ODD, x += b, y += c + 4;
    TW_EVEN, x += c, y += a + 5;
    return (u64)y << 32 | x;
}

/* The quotient comes from the exact remainder: floor(1.0 / 0.1) is 10, but 1.0 // 0.1 is 9. */
#define TW_FLOAT_HELPERS(T, F)                                                                    \
    TW_FN T tw_remainder##F(T a, T b) {                                                           \
        const T rest = fmod##F(a, b);                                                             \
        if (rest == 0) return copysign##F((T)0, b);                                               \
        return (rest < 0) != (b < 0) ? rest + b : rest;                                           \
    }                                                                                             \
    TW_FN T tw_floor_divide##F(T a, T b) {                                                        \
        if (b == 0) return a / b;                                                                 \
        const T rest = fmod##F(a, b);                                                             \
        const T near = (a - rest) / b - (T)(rest != 0 && (rest < 0) != (b < 0));                  \
        if (near == 0) return copysign##F((T)0, a / b);                                           \
        return floor##F(near) + (T)(near - floor##F(near) > (T)0.5);                              \
    }                                                                                             \
    TW_FN T tw_logaddexp##F(T a, T b) {                                                           \
        if (a == b) return a + (T)0.693147180559945309417;                                        \
        return (a > b ? a : b) + log1p##F(exp##F(-fabs##F(a - b)));                               \
    }
TW_FLOAT_HELPERS(float, f)
TW_FLOAT_HELPERS(double, )
