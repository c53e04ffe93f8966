/* Names the word in a WAV file on standard input, with the model that spoken_words.py exports. */

#include <stdio.h>
#include <string.h>

#include "words.h"

static uint32_t little_endian(const unsigned char *bytes, int count) {
    return count ? bytes[0] + 256 * little_endian(bytes + 1, count - 1) : 0;
}

/* Reads up to the samples, and returns their bytes. That is 0 if they are not the model's kind. */
static uint32_t read_header(void) {
    unsigned char chunk[16];
    int fits = 0;
    if (!fread(chunk, 12, 1, stdin) || memcmp(chunk + 8, "WAVE", 4)) return 0;
    while (fread(chunk, 8, 1, stdin)) {
        uint32_t size = little_endian(chunk + 4, 4);
        if (!memcmp(chunk, "data", 4)) return fits ? size : 0;
        if (!memcmp(chunk, "fmt ", 4) && size >= 16 && fread(chunk, 16, 1, stdin)) {
            fits = chunk[2] == 1 && little_endian(chunk + 4, 4) == WORDS_SAMPLE_RATE && chunk[14] == 16;
            size -= 16;
        }
        for (size += size % 2; size > 0 && getchar() != EOF; --size) continue;
    }
    return 0;
}

int main(void) {
    static words_state state;
    unsigned char bytes[2 * WORDS_X_SIZE];
    float samples[WORDS_X_SIZE], probabilities[WORDS_Y_SIZE] = {0};
    uint32_t frames = read_header() / sizeof bytes;
    int best = 0;
    if (!frames) {
        fprintf(stderr, "the input must be a WAV of 16-bit mono samples at %d Hz\n", WORDS_SAMPLE_RATE);
        return 1;
    }
    words_reset(&state);
    for (; frames > 0 && fread(bytes, sizeof bytes, 1, stdin); --frames) {
        for (int k = 0; k < WORDS_X_SIZE; ++k) samples[k] = (int16_t)little_endian(bytes + 2 * k, 2) / 32768.0f;
        words_process(&state, samples, probabilities, 1);
    }
    for (int k = 1; k < WORDS_CLASSES_COUNT; ++k) best = probabilities[k] > probabilities[best] ? k : best;
    printf("%s %.3f\n", words_classes[best], probabilities[best]);
    return 0;
}
