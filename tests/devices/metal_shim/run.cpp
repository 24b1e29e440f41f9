// Runs a kernel with a thread for each of a threadgroup's. Reads plan, jobs, source and output from
// stdin, each into an allocation of exactly its size, and writes the output to stdout.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include KERNEL

// Two take turns. With one, TSan takes a thread that is already at the next barrier to have done its
// work before this one, and misses races.
static pthread_barrier_t barriers[2];
static thread_local uint barriers_passed;

void metal::threadgroup_barrier(mem_flags) { pthread_barrier_wait(&barriers[barriers_passed++ % 2]); }

static uchar *receive(size_t size) {
    void *bytes = malloc(size);
    if (fread(bytes, 1, size, stdin) != size) exit(2);
    return static_cast<uchar *>(bytes);
}

int main(int, char **argv) {
    const bool is_pixels = argv[1] == std::string("pixels");
    uint threads = atoi(argv[2]), group_size = atoi(argv[3]);
    size_t out_size = atol(argv[7]);
    long *plan = reinterpret_cast<long *>(receive(atol(argv[4])));
    uchar *jobs = receive(atol(argv[5])), *source = receive(atol(argv[6])), *out = receive(out_size);
    if (threads % group_size) return 3;
    for (pthread_barrier_t &barrier : barriers) pthread_barrier_init(&barrier, nullptr, group_size);
    std::vector<std::thread> group;
    for (uint thread = 0; thread < group_size; thread++)
        group.emplace_back([=] {
            for (uint tile = 0; tile < threads / group_size; tile++) {
                if (is_pixels) decode_pixels(plan, reinterpret_cast<PixelJob *>(jobs), source, out, tile, thread);
                else decode_tiles(plan, reinterpret_cast<TileJob *>(jobs), source, out, tile, thread);
                metal::threadgroup_barrier({});  // the next threadgroup reuses this one's memory
            }
        });
    for (std::thread &thread : group) thread.join();
    fwrite(out, 1, out_size, stdout);
    free(plan), free(jobs), free(source), free(out);
}
