/* The rle loops of isa.h, eight bytes at a time. The including file defines TARGET and:
 *
 *   differing(a, b)                a bit for each of 64 bytes that differ
 *   count_bits(bits)               the number of set bits
 *   pack8(out, group, mask)        the marked bytes of a group, to the front of out
 *   patch8(group, literals, mask)  literals, to the marked bytes of a group
 *   spread8(group, literals, mask) the same, with zeros in the others
 *   runs64(block, run, masks)      a block of a key; `run` points to the literal in force, and the next one is returned
 *   fill64(block, value)           a block of one value
 *   copy_out(stack, frame, length, streaming)
 */

/* A bit for each byte of `bits` that is not zero. */
TARGET ALWAYS_INLINE unsigned nonzero_bytes(uint64_t bits) {
    const uint64_t low = 0x7f7f7f7f7f7f7f7f;
    uint64_t high = (((bits & low) + low) | bits) & ~low;
    return (unsigned)((high >> 7) * 0x0102040810204080 >> 56);
}

TARGET static size_t count_differing(const uint8_t *a, const uint8_t *b, size_t length, size_t enough) {
    size_t count = 0;
    for (size_t at = 0; at + 64 <= length && count < enough; at += 64) count += count_bits(differing(a + at, b + at));
    return count;
}

TARGET static void mark(TileParts *parts, const uint8_t *frame, const uint8_t *base, size_t length,
                        uint64_t forced) {
    uint64_t marks[TILE_BYTES / 64];
    size_t blocks = (length + 63) / 64;
    for (size_t b = 0; b < blocks; b++) {
        uint64_t kept = length - 64 * b < 64 ? ((uint64_t)1 << length % 64) - 1 : ~(uint64_t)0;
        marks[b] = (differing(frame + 64 * b, base + 64 * b) & kept) | (b ? 0 : forced);
    }
    uint8_t *group_masks = parts->group_masks, *byte_masks = parts->byte_masks;
    uint8_t *literals = parts->literals;
    for (size_t first = 0; first < blocks; first += 64) {
        /* Collecting the marked blocks first avoids a branch that cannot be predicted. */
        uint64_t marked = 0;
        for (size_t b = first; b < smaller(blocks, first + 64); b++)
            marked |= (uint64_t)(marks[b] != 0) << b % 64;
        parts->block_mask[first / 64] = marked;
        for (; marked; marked &= marked - 1) {
            size_t b = first + lowest_bit(marked);
            unsigned groups = nonzero_bytes(marks[b]);
            *group_masks++ = (uint8_t)groups;
            for (; groups; groups &= groups - 1) {
                unsigned at = 8 * lowest_bit(groups);
                uint8_t mask = (uint8_t)(marks[b] >> at);
                *byte_masks++ = mask;
                pack8(literals, frame + 64 * b + at, mask);
                literals += txb_masks.count[mask];
            }
        }
    }
    parts->blocks = (size_t)(group_masks - parts->group_masks);
    parts->groups = (size_t)(byte_masks - parts->byte_masks);
    parts->bytes = (size_t)(literals - parts->literals);
}

TARGET static void fill_runs(uint8_t *frame, const Tile *tile, size_t length, OutputPrefetch *ahead) {
    /* Unfolding all the masks first lets the stores land before they are read again. */
    uint8_t masks[TILE_BYTES / 64][8];
    const uint8_t *group_masks = tile->group_masks, *byte_masks = tile->byte_masks;
    const size_t marked_blocks = (size_t)(byte_masks - group_masks);
    for (size_t i = 0; i < marked_blocks; i++) {
        spread8(masks[i], byte_masks, group_masks[i]);
        byte_masks += txb_masks.count[group_masks[i]];
    }
    const uint8_t *run = tile->literals - 1, *next = masks[0];
    OutputPrefetch in_registers = *ahead;
    for (size_t first = 0; 64 * first < length; first += 64) {
        uint64_t marked = block_marks(tile, first, length);
        for (size_t b = first; b < first + 64 && 64 * b < length; b++, marked >>= 1) {
            if (marked & 1) run = runs64(frame + 64 * b, run, next), next += 8;
            else fill64(frame + 64 * b, *run);
            prefetch_output(&in_registers, 1);
        }
    }
    ahead->at = in_registers.at;
}

/* Appends `first` plus the number of each set bit, and writes up to eight entries in all. */
TARGET ALWAYS_INLINE uint16_t *list_bits(uint16_t *restrict list, unsigned first, unsigned mask) {
    for (int i = 0; i < 8; i++) list[i] = (uint16_t)(first + txb_masks.lanes[mask][i]);
    return list + txb_masks.count[mask];
}

/* Listing the marked blocks, then the groups, leaves one unpredictable branch for each level. */
TARGET ALWAYS_INLINE size_t list_groups(uint16_t *groups, const Tile *tile, size_t length) {
    uint16_t blocks[TILE_BYTES / 64 + 8], *end = blocks;
    for (unsigned i = 0; i < block_mask_bytes(length); i++) end = list_bits(end, 8 * i, tile->block_mask[i]);
    const size_t count = (size_t)(tile->byte_masks - tile->group_masks);
    end = groups;
    for (size_t i = 0; i < count; i++) end = list_bits(end, 8u * blocks[i], tile->group_masks[i]);
    return (size_t)(tile->literals - tile->byte_masks);
}

TARGET ALWAYS_INLINE void patch_groups(uint8_t *frame, const uint16_t *groups, size_t count, const Tile *tile,
                                       uint64_t *replaced, OutputPrefetch *ahead) {
    const uint8_t *byte_masks = tile->byte_masks, *literals = tile->literals;
    OutputPrefetch in_registers = *ahead;
    for (size_t i = 0; i < count; i++) {
        uint8_t *group = frame + 8 * (size_t)groups[i];
        size_t mask = byte_masks[i];
        prefetch_output(&in_registers, 1);
        if (replaced) replaced[i] = load64(group);
        patch8(group, literals, mask);
        literals += txb_masks.count[mask];
    }
    ahead->at = in_registers.at;
}

TARGET static void patch(uint8_t *frame, const Tile *tile, size_t length, OutputPrefetch *ahead) {
    uint16_t groups[TILE_BYTES / 8 + 8];
    patch_groups(frame, groups, list_groups(groups, tile, length), tile, NULL, ahead);
}

/* Patching the key and restoring it afterwards is quicker than patching a copy. */
TARGET static void emit(uint8_t *stack, uint8_t *second_stack, uint8_t *key, const Tile *tile, size_t length,
                        int streaming, OutputPrefetch *ahead) {
    uint16_t groups[TILE_BYTES / 8 + 8];
    uint64_t replaced[TILE_BYTES / 8];
    const size_t count = list_groups(groups, tile, length);
    patch_groups(key, groups, count, tile, replaced, ahead);
    copy_out(stack, key, length, streaming);
    if (second_stack) copy_out(second_stack, key, length, streaming);
    for (size_t i = 0; i < count; i++) store64(key + 8 * (size_t)groups[i], replaced[i]);
}
