/* Each kernel reads 256 floats at most and writes 40. Together they draw out what vectorisers do. */
float expf(float), sqrtf(float), fabsf(float), floorf(float), fmaxf(float, float), fminf(float, float);
double exp(double), sqrt(double), pow(double, double), floor(double);
#define N 40
#define KERNEL(name) void name(const float *restrict x, float *restrict y)
#define EACH for (int i = 0; i < N; i++)

KERNEL(relu) { EACH y[i] = x[i] > 0 ? x[i] : 0; }
KERNEL(leaky) { EACH y[i] = x[i] < 0 ? 0.1f * x[i] : x[i]; }
KERNEL(clip) { EACH y[i] = fminf(fmaxf(x[i] + 0.5f, 0), 1) * x[i]; }
KERNEL(band) { EACH y[i] = x[i] > -0.5f && x[i] < x[i + N] ? x[i] - x[i + N] : -fabsf(x[i]); }
KERNEL(normalise) { EACH y[i] = x[i] / sqrtf(x[i + N] * x[i + N] + 1) + 1 / (2 + fabsf(x[i + 1])); }
KERNEL(fraction) { EACH y[i] = x[i] - floorf(x[i]); }
KERNEL(ramp) { EACH y[i] = x[i] * i + (i % 3 == 1 ? 2.f : x[i + N]); }
KERNEL(reverse) { EACH y[i] = x[N - 1 - i] + 1; }
KERNEL(stride2) { EACH y[i] = x[2 * i] - x[2 * i + 1]; }
KERNEL(stride3) { EACH y[i] = x[3 * i] + 2 * x[3 * i + 2]; }
KERNEL(stride5) { EACH y[i] = 3 * x[5 * i + 1]; }
KERNEL(upsample) { EACH y[i] = x[i / 3] + x[i / 2]; }
KERNEL(transpose) { EACH y[i] = x[i % 5 * 8 + i / 5]; }
KERNEL(interleave) { for (int i = 0; i < N / 2; i++) y[2 * i] = x[i], y[2 * i + 1] = -x[i + N]; }
KERNEL(pad) { EACH y[i] = i % 10 >= 1 && i % 10 < 9 ? x[i / 10 * 8 + i % 10 - 1] : 0; }
KERNEL(literals) { EACH y[i] = (x[i] * 0.1 - 0.3) / sqrt(x[i + N] * x[i + N] + 1e-5); }
KERNEL(logistic) { EACH y[i] = 1.0 / (1.0 + exp(-x[i])) + pow(2.5, x[i + 1]); }
KERNEL(steps) { EACH y[i] = floor(x[i] * 3.1); }
KERNEL(slope) { EACH y[i] = x[i] < 0 ? x[i] * 0.01 : x[i]; }

KERNEL(mean) {
    for (int i = 0; i < N; i++) {
        double sum = 0.2;
        for (int k = 0; k < 37; k++) sum += x[i + k];
        y[i] = sum / 37;
    }
}

KERNEL(convolve) {
    for (int i = 0; i < N; i++) {
        float sum = 0;
        for (int k = 0; k < 5; k++)
            if (i + k >= 2 && i + k < N + 2) sum += x[i + k - 2] * (k + 0.5f);
        y[i] = sum;
    }
}

KERNEL(dense) {
    for (int i = 0; i < N; i++) {
        float sum = 0;
        for (int k = 0; k < 67; k++) sum += x[i + k] * x[128 + k];
        y[i] = sum;
    }
}

KERNEL(pool) {
    for (int i = 0; i < N; i++) {
        float top = x[4 * i];
        for (int k = 1; k < 35; k++) top = x[4 * i + k] > top ? x[4 * i + k] : top;
        y[i] = top;
    }
}

KERNEL(softmax) {
    float kept[N], sum = 0;
    EACH sum += kept[i] = expf(x[i]);
    EACH y[i] = kept[i] / sum;
}

/* On a 32-bit processor these counters take two words, and the skipped path restores fewer registers. */
KERNEL(wide_counters) {
    for (long long i = 0; i < N; i++) {
        y[i] = 0;
        for (long long j = 2; j >= 0; j--)
            for (long long k = 0; k < 50; k++)
                if (i + j > 1 && i + j < N) y[i] += x[i + j + k];
    }
}

/* Sixteen lanes at once, for the widest shuffles and for masks. The loop keeps their constants in registers. */
typedef float wide __attribute__((vector_size(64), aligned(4)));
#define SHUFFLE(...) \
    for (volatile int i = 0; i < 3; i++) { \
        wide a = *(wide *)(x + 12 * i) + 1, b = *(wide *)(x + 64 + 12 * i) * 2, zero = {0}; \
        *(wide *)(y + 12 * i) = __builtin_shufflevector(__VA_ARGS__); \
    }
KERNEL(scramble) { SHUFFLE(a, b, 3, 30, 7, 7, 16, 1, 22, 9, 0, 31, 12, 18, 5, 27, 14, 2) }
KERNEL(slide) { SHUFFLE(a, b, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18) }
KERNEL(blocks) { SHUFFLE(a, b, 12, 13, 14, 15, 4, 5, 6, 7, 16, 17, 18, 19, 24, 25, 26, 27) }
KERNEL(pairs) { SHUFFLE(a, b, 6, 7, 18, 19, 0, 1, 30, 31, 2, 3, 2, 3, 24, 25, 12, 13) }
KERNEL(blend) { SHUFFLE(a, b, 0, 17, 18, 3, 4, 5, 22, 7, 24, 9, 10, 27, 28, 29, 14, 31) }
KERNEL(spread) { SHUFFLE(a, zero, 16, 0, 1, 16, 2, 16, 16, 3, 4, 5, 16, 6, 16, 7, 8, 16) }
KERNEL(scatter) { EACH y[i * 7 % N] = x[i] + x[i * i % 61]; }
KERNEL(guarded) { EACH y[i] = 1; EACH if (x[i] > x[i + N]) y[i] = x[i + 2 * N]; }
