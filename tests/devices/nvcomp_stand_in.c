/* nvCOMP's batched decompression on the host. It is compiled against the real header, so each
 * argument is where the real library looks for it. */
#include <nvcomp.h>
#include <string.h>

enum { SCRATCH_PER_BYTE = 2 };

cudaStream_t last_stream;
int launches;
nvcompStatus_t reported; /* of each record */

const char *nvcompGetStatusString(nvcompStatus_t status) { return "refused by the stand-in"; }

/* stand_ins.py points these at Python's codecs, so that no C library need be installed. */
typedef size_t Decode(const void *in, size_t size, void *out, size_t room);
Decode *decode_LZ4, *decode_Zstd;

#if NVCOMP_VER_MAJOR >= 6 && !defined(AS_VERSION_5)
#define SIZER(X, ...) nvcompBatched##X##DecompressGetTempSize(__VA_ARGS__, cudaStream_t stream)
#else
#define SIZER(X, ...) nvcompBatched##X##DecompressGetTempSizeAsync(__VA_ARGS__)
#endif

#define STAND_IN(X)                                                                               \
    nvcompStatus_t nvcompBatched##X##DecompressGetRequiredAlignments(                             \
        nvcompBatched##X##DecompressOpts_t options, nvcompAlignmentRequirements_t *needs) {       \
        *needs = (nvcompAlignmentRequirements_t){.input = 1, .output = 1, .temp = 8};             \
        return nvcompSuccess;                                                                     \
    }                                                                                             \
    nvcompStatus_t SIZER(X, size_t count, size_t longest,                                         \
                         nvcompBatched##X##DecompressOpts_t options, size_t *bytes, size_t all) { \
        *bytes = SCRATCH_PER_BYTE * all;                                                          \
        return count && all <= count * longest ? nvcompSuccess : nvcompErrorInvalidValue;         \
    }                                                                                             \
    nvcompStatus_t nvcompBatched##X##DecompressAsync(                                             \
        const void *const *ins, const size_t *sizes, const size_t *rooms, size_t *written,        \
        size_t count, void *const scratch, size_t scratch_bytes, void *const *outs,               \
        nvcompBatched##X##DecompressOpts_t options, nvcompStatus_t *statuses,                     \
        cudaStream_t stream) {                                                                    \
        size_t all = 0;                                                                           \
        if (options.backend != NVCOMP_DECOMPRESS_BACKEND_CUDA) return nvcompErrorNotSupported;    \
        memset(scratch, 0, scratch_bytes);                                                        \
        for (size_t i = 0; i < count; all += rooms[i++]) {                                        \
            written[i] = decode_##X(ins[i], sizes[i], outs[i], rooms[i]);                         \
            statuses[i] = reported;                                                               \
            if (written[i] != rooms[i]) return nvcompErrorCannotDecompress;                       \
        }                                                                                         \
        last_stream = stream;                                                                     \
        launches++;                                                                               \
        return scratch_bytes >= SCRATCH_PER_BYTE * all ? nvcompSuccess : nvcompErrorInvalidValue; \
    }

STAND_IN(LZ4)
STAND_IN(Zstd)
