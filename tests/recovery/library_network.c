/* A network in the style of a wrapper around a kernel library: im2col, then OpenBLAS. Weights come from files. */
#include <cblas.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { C = 3, H = 12, W = 18, F = 8, CLASSES = 5, POOLED = F * (H / 4) * (W / 4 + 1) };
static float *first, *first_bias, *second, *second_bias, *third, *matrix, *matrix_bias;

static float *constant(const char *name, size_t count) {
    char path[64];
    snprintf(path, sizeof path, "Constant/%s.bin", name);
    float *values = calloc(count, sizeof(float));
    FILE *file = fopen(path, "rb");
    if (file) { /* like NNFusion, it carries on without a file */
        count = fread(values, sizeof(float), count, file);
        fclose(file);
    }
    return values;
}

static float *convolve(const float *x, int c, int h, int w, int k, int stride, const float *kernel, const float *bias) {
    int pad = k / 2, rows = (h + 2 * pad - k) / stride + 1, columns = (w + 2 * pad - k) / stride + 1, n = rows * columns;
    float *patches = malloc(sizeof(float) * c * k * k * n), *y = malloc(sizeof(float) * F * n);
    for (int tap = 0; tap < c * k * k; tap++)
        for (int p = 0; p < n; p++) {
            int i = p / columns * stride + tap / k % k - pad, j = p % columns * stride + tap % k - pad;
            patches[tap * n + p] = i >= 0 && i < h && j >= 0 && j < w ? x[(tap / k / k * h + i) * w + j] : 0;
        }
    for (int p = 0; p < F * n; p++) y[p] = bias ? bias[p / n] : 0;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, F, n, c * k * k, 1, kernel, c * k * k, patches, n, 1, y, n);
    free(patches);
    return y;
}

static void relu(float *x, int count) {
    for (int p = 0; p < count; p++) x[p] = x[p] > 0 ? x[p] : 0;
}

static void pool(const float *x, int h, int w, float *y) {
    int rows = h / 2, columns = (w + 1) / 2;
    for (int p = 0; p < F * rows * columns; p++) {
        y[p] = -INFINITY;
        for (int tap = 0; tap < 4; tap++) {
            int i = p / columns % rows * 2 + tap / 2, j = p % columns * 2 + tap % 2;
            if (j < w) y[p] = fmaxf(y[p], x[(p / columns / rows * h + i) * w + j]);
        }
    }
}

static void softmax(float *x) {
    float largest = x[0], sum = 0;
    for (int p = 1; p < CLASSES; p++) largest = fmaxf(largest, x[p]);
    for (int p = 0; p < CLASSES; p++) sum += x[p] = expf(x[p] - largest);
    for (int p = 0; p < CLASSES; p++) x[p] /= sum;
}

#ifndef FILES
__attribute__((noinline))
#endif
static void network(const float *x, float *y) {
    static float pooled[POOLED];
    float *stem = convolve(x, C, H, W, 5, 2, first, first_bias);
    relu(stem, F * H * W / 4);
    float *inner = convolve(stem, F, H / 2, W / 2, 3, 1, second, second_bias);
    for (int p = 0; p < F * H * W / 4; p++) inner[p] = tanhf(inner[p]);
    float *outer = convolve(inner, F, H / 2, W / 2, 1, 1, third, NULL);
    cblas_saxpy(F * H * W / 4, 1, stem, 1, outer, 1);
    pool(outer, H / 2, W / 2, pooled);
    memcpy(y, matrix_bias, sizeof(float) * CLASSES);
    cblas_sgemv(CblasRowMajor, CblasNoTrans, CLASSES, POOLED, 1, matrix, POOLED, pooled, 1, 1, y, 1);
    softmax(y);
    free(stem), free(inner), free(outer);
}

int main(int count, char **words) {
    first = constant("first", F * C * 25), first_bias = constant("first_bias", F);
    second = constant("second", F * F * 9), second_bias = constant("second_bias", F), third = constant("third", F * F);
    matrix = constant("matrix", CLASSES * POOLED), matrix_bias = constant("matrix_bias", CLASSES);
    float *x = malloc(sizeof(float) * C * H * W), *y = malloc(sizeof(float) * CLASSES);
#ifdef FILES
    FILE *input = count == 3 ? fopen(words[1], "rb") : NULL;
    if (!input || fread(x, sizeof(float), C * H * W, input) != C * H * W) return puts("usage: model IN OUT"), 2;
    network(x, y);
    FILE *output = fopen(words[2], "wb");
    fwrite(y, sizeof(float), CLASSES, output);
    return fclose(output);
#else
    for (int p = 0; p < C * H * W; p++) x[p] = 1;
    for (int round = 0; round < 100; round++) network(x, y);
    printf("%f\n", y[0]);
#endif
}
