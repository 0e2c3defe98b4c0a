// Reads a buffer once on every core. Each thread follows several streams, as a matrix product does.
#include <omp.h>
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(64), aligned(8)));

typedef struct {
    const Line *lines;
    int64_t bytes, threads, streams;
} Arguments;

// Returns a digest of what it read, so that the compiler keeps the reads.
int read_all(const Arguments *arguments) {
    const int64_t streams = arguments->streams;
    const int64_t length = arguments->bytes / sizeof(Line) / arguments->threads / streams;
    uint64_t digest = 0;
#pragma omp parallel for num_threads(arguments->threads) reduction(+ : digest)
    for (int64_t thread = 0; thread < arguments->threads; thread++) {
        const Line *own = arguments->lines + thread * streams * length;
        Line sum = {0};
        for (int64_t line = 0; line < length; line++)
            for (int64_t stream = 0; stream < streams; stream++) sum += own[stream * length + line];
        for (int lane = 0; lane < 8; lane++) digest += sum[lane];
    }
    return (int)digest;
}
