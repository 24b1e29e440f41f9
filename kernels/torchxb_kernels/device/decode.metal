// rle and pixel in Metal, with one threadgroup for each job. A thread first expands the masks of one
// block; then all of them work on the tile side by side. They use plain barriers and no SIMD-group calls.
#include <metal_stdlib>
using namespace metal;

enum { THREADS = 128, GROUPS = 8 * THREADS, MAX_CHAIN = 3 };
enum { TILE_HEADER = 5, PALETTE_HEADER = 6, RESIDUAL_HEADER = 2, RESIDUAL = 255, COLUMNS = 32, PIXELS = 128 * COLUMNS };

// The jobs of plan.py.
struct Target {
    long places, place_count, chunk, stride;
};

struct TileJob {
    Target target;
    long start, length, raw, tiles[MAX_CHAIN];
};

struct PixelJob {
    Target target;
    long start, rows, columns, channels, row_step, column_step, channel_step, tiles[MAX_CHAIN];
};

// For each group of 8 bytes or pixels: which of them are marked, and how many marks come before it.
struct Marks {
    uchar masks[GROUPS];
    ushort before[GROUPS];
};

inline uint load_short(device const uchar *at) { return uint(at[0]) | uint(at[1]) << 8; }

// The sum of `count` over the threads before this one. Every thread must call it.
inline uint sum_before(threadgroup uint *counts, uint block, uint count) {
    counts[block] = count;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    uint sum = 0;
    for (uint earlier = 0; earlier < block; earlier++) sum += counts[earlier];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return sum;
}

inline uint is_block_marked(device const uchar *block_mask, uint blocks, uint block) {
    return block < blocks ? uint(block_mask[block / 8]) >> (block % 8) & 1 : 0;
}

// Fills in this block's marks, from three levels of masks. Every thread must call it.
inline void expand_masks(device const uchar *block_mask, uint blocks, uint marked_blocks, uint block,
                         threadgroup uint *counts, threadgroup Marks *marks) {
    device const uchar *group_masks = block_mask + (blocks + 7) / 8;
    uint is_marked = is_block_marked(block_mask, blocks, block), rank = sum_before(counts, block, is_marked);
    uint groups = is_marked != 0 ? uint(group_masks[rank]) : 0;
    device const uchar *masks = group_masks + marked_blocks + sum_before(counts, block, popcount(groups));

    uint count = 0;
    for (uint group = 0; group < 8; group++) {
        uint mask = (groups >> group & 1) != 0 ? uint(*masks++) : 0;
        marks->masks[8 * block + group] = uchar(mask);
        marks->before[8 * block + group] = ushort(count);
        count += popcount(mask);
    }
    uint before = sum_before(counts, block, count);
    for (uint group = 0; group < 8; group++) marks->before[8 * block + group] += ushort(before);
}

inline bool is_marked(threadgroup const Marks *marks, uint at) {
    return (uint(marks->masks[at / 8]) >> (at % 8) & 1) != 0;
}

// The number of marks up to and including this one.
inline uint rank_of(threadgroup const Marks *marks, uint at) {
    uint mask = uint(marks->masks[at / 8]) & (0xFFu >> (7 - at % 8));
    return uint(marks->before[at / 8]) + popcount(mask);
}

// Writes one byte of a frame in each of the frame's places.
inline void store_byte(device const long *plan, device const Target *target, device uchar *out, uint byte, uchar value) {
    uint chunk = uint(target->chunk), gap = uint(target->stride) - chunk;
    if (gap != 0) byte += byte / chunk * gap;
    device const long *places = plan + target->places / 8;
    for (long place = 0; place < target->place_count; place++) out[places[place] + byte] = value;
}

kernel void decode_tiles(device const long *plan [[buffer(0)]],
                         device const TileJob *jobs [[buffer(1)]],
                         device const uchar *source [[buffer(2)]],
                         device uchar *out [[buffer(3)]],
                         uint number [[threadgroup_position_in_grid]],
                         uint block [[thread_position_in_threadgroup]]) {
    threadgroup uint counts[THREADS];
    threadgroup Marks marks[MAX_CHAIN];
    device const TileJob *job = jobs + number;
    uint size = uint(job->length), blocks = (size + 63) / 64;

    long literals[MAX_CHAIN] = {0, 0, 0};
    for (uint link = 0; link < MAX_CHAIN; link++) {
        if (job->tiles[link] == 0) continue;
        device const uchar *tile = source + job->tiles[link];
        expand_masks(tile + TILE_HEADER, blocks, uint(tile[0]), block, counts, &marks[link]);
        literals[link] = job->tiles[link] + TILE_HEADER + (blocks + 7) / 8 + tile[0] + load_short(tile + 1);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint at = block; at < size; at += THREADS) {
        uint link = MAX_CHAIN - 1;  // the last record that sets this byte
        while (link > 0 && !(literals[link] != 0 && is_marked(&marks[link], at))) link--;
        uchar value = 0;
        if (literals[link] != 0) value = source[literals[link] + rank_of(&marks[link], at) - 1];
        else if (job->raw != 0) value = source[job->raw + at];
        store_byte(plan, &job->target, out, uint(job->start) + at, value);
    }
}

// The `width` bits from bit `first` on. It reads nothing past the last of them.
inline uint load_bits(device const uchar *data, uint first, uint width) {
    if (width == 0) return 0;
    uint pair = first % 8 + width > 8 ? load_short(data + first / 8) : uint(data[first / 8]);
    return pair >> (first % 8) & ((1u << width) - 1);
}

// Adds each byte of two words, with no carry from one to the next.
inline uint add_channels(uint a, uint b) { return ((a & 0x7F7F7F7Fu) + (b & 0x7F7F7F7Fu)) ^ ((a ^ b) & 0x80808080u); }

inline void apply_palette(device const uchar *tile, uint rows, uint channels, bool is_key, uint block,
                          threadgroup uint *counts, threadgroup Marks *marks, threadgroup uint *pixels) {
    uint blocks = (rows + 1) / 2, bits = uint(tile[0]), colour_count = load_short(tile + 4);
    device const uchar *colours = tile + PALETTE_HEADER + (blocks + 7) / 8 + tile[1] + load_short(tile + 2);
    expand_masks(tile + PALETTE_HEADER, blocks, uint(tile[1]), block, counts, marks);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint at = block; at < rows * COLUMNS; at += THREADS) {
        if (!is_marked(marks, at)) continue;
        uint index = rank_of(marks, at) - 1, colour = 0;
        if (bits != 0) index = load_bits(colours + colour_count * channels, index * bits, bits);
        for (uint channel = 0; channel < channels; channel++)
            colour |= uint(colours[channel * colour_count + index]) << 8 * channel;
        pixels[at] = colour;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint at = COLUMNS + block; is_key && block < COLUMNS && at < rows * COLUMNS; at += COLUMNS)
        if (!is_marked(marks, at)) pixels[at] = pixels[at - COLUMNS];
}

// Each thread unpacks one block.
inline void apply_residuals(device const uchar *tile, uint rows, uint channels, bool is_key, uint block,
                            threadgroup uint *counts, threadgroup uint *pixels) {
    uint blocks = (rows + 1) / 2, is_stored = is_block_marked(tile + RESIDUAL_HEADER, blocks, block), size = 0;
    device const uchar *all_widths = tile + RESIDUAL_HEADER + (blocks + 7) / 8;
    device const uchar *widths = all_widths + 4 * channels * sum_before(counts, block, is_stored);
    for (uint group = 0; group < 8 * channels * is_stored; group++) size += load_bits(widths, 4 * group, 4);
    device const uchar *data = all_widths + 4 * channels * tile[1] + sum_before(counts, block, size);
    for (uint group = 0; group < 8 * channels * is_stored; group++) {
        uint width = load_bits(widths, 4 * group, 4), sign = 1u << width >> 1, channel = group / 8;
        uint spread = channel == 1 && channels >= 3 ? 0x010101u : 1u << 8 * channel;  // green is added to all three
        threadgroup uint *eight = pixels + 64 * block + 8 * (group % 8);
        for (uint at = 0; at < 8; at++)
            eight[at] = add_channels(eight[at], (((load_bits(data, at * width, width) ^ sign) - sign) & 255) * spread);
        data += width;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint at = COLUMNS + block; is_key && block < COLUMNS && at < rows * COLUMNS; at += COLUMNS)
        pixels[at] = add_channels(pixels[at], pixels[at - COLUMNS]);
}

kernel void decode_pixels(device const long *plan [[buffer(0)]],
                          device const PixelJob *jobs [[buffer(1)]],
                          device const uchar *source [[buffer(2)]],
                          device uchar *out [[buffer(3)]],
                          uint number [[threadgroup_position_in_grid]],
                          uint block [[thread_position_in_threadgroup]]) {
    threadgroup uint counts[THREADS];
    threadgroup Marks marks;
    threadgroup uint pixels[PIXELS];  // with a channel in each byte
    device const PixelJob *job = jobs + number;
    uint rows = uint(job->rows), channels = uint(job->channels);

    for (uint at = block; at < PIXELS; at += THREADS) pixels[at] = 0;
    for (uint link = 0; link < MAX_CHAIN; link++) {
        if (job->tiles[link] == 0) continue;
        device const uchar *tile = source + job->tiles[link];
        if (tile[0] == RESIDUAL) apply_residuals(tile, rows, channels, link == 0, block, counts, pixels);
        else apply_palette(tile, rows, channels, link == 0, block, counts, &marks, pixels);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint at = block; block % COLUMNS < uint(job->columns) && at < rows * COLUMNS; at += THREADS) {
        long byte = job->start + at / COLUMNS * job->row_step + at % COLUMNS * job->column_step;
        for (uint channel = 0; channel < channels; channel++, byte += job->channel_step)
            store_byte(plan, &job->target, out, uint(byte), uchar(pixels[at] >> 8 * channel));
    }
}
