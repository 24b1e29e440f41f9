#include "pack/move.h"

static const Copied *fail(Mover *m, int status) {
    m->status = status;
    return NULL;
}

const Copied *txb_mover_note(Mover *m, Copied copy) {
    Copied *row = append_to(&m->copies, sizeof copy);
    uint64_t *end = row ? entry_for(&m->newest, copy.from) : NULL;
    if (!end) return fail(m, TXB_NO_MEMORY);
    *row = copy;
    *end = m->copies.size;
    return row;
}

/* A copy that leads to nothing before `horizon`, or null. */
static const Copied *usable_copy(const Mover *m, uint64_t from, uint64_t horizon) {
    uint64_t end = m->newest.entries ? probe(&m->newest, from)->value : 0;
    const Copied *copy = end ? (const Copied *)(m->copies.bytes + end) - 1 : NULL;
    return copy && copy->needs >= horizon ? copy : NULL;
}

/* Moves the cursor on, and returns the bytes that it passed, or null if they are only counted. */
static uint8_t *advance(Mover *m, uint64_t size) {
    uint64_t index = (m->cursor >> m->shift) - (m->head >> m->shift);
    uint64_t within = m->cursor - (index ? m->cursor >> m->shift << m->shift : m->head);
    m->cursor += size;
    return index < m->out_count && within + size <= m->outs[index].size ? m->outs[index].bytes + within : NULL;
}

/* Copies `size` bytes to the cursor, or to the next page if this one has no room for them. */
static uint8_t *copy_bytes(Mover *m, uint64_t from, size_t size, uint64_t *to) {
    uint64_t page_bytes = (uint64_t)1 << m->shift, left = page_bytes - (m->cursor & (page_bytes - 1));
    uint8_t *padding = size + SLACK > left ? advance(m, left) : NULL;
    if (padding) memset(padding, 0, (size_t)left);
    *to = m->cursor;
    uint8_t *bytes = advance(m, size);
    if (bytes) memcpy(bytes, locate(m->source, from, size), size);
    return bytes;
}

/* Copies a record after whatever it is a difference from. The result is good until the next copy. */
static const Copied *move_record(Mover *m, uint64_t from, size_t frame_bytes, uint64_t horizon, int depth) {
    const Copied *known = usable_copy(m, from, horizon), *base = NULL;
    if (known) return known;
    Record record;
    if (depth == MAX_CHAIN || !read_record(m->source, from, frame_bytes, &record)) return fail(m, TXB_CORRUPT);
    if (record.base_at && !(base = move_record(m, record.base_at, frame_bytes, horizon, depth + 1))) return NULL;
    uint64_t to;
    size_t size = (size_t)(record.payload + record.size - locate(m->source, from, RECORD_HEADER));
    uint8_t *bytes = copy_bytes(m, from, size, &to);
    if (bytes && base) store32(bytes + RECORD_HEADER, (uint32_t)(to - base->to));
    return txb_mover_note(m, (Copied){from, to, base ? base->needs : to});
}

static const Copied *move_stack(Mover *m, uint64_t from) {
    uint64_t horizon = m->cursor > m->reach ? m->cursor - m->reach : 0, needs = UINT64_MAX, to;
    const Copied *copy = usable_copy(m, from, horizon);
    if (copy) return copy;
    Stack stack;
    if (!read_stack(m->source, (int64_t)from, &stack)) return fail(m, TXB_CORRUPT);
    for (size_t f = 0; f < stack.links; f++) {
        if (!stack.at[f]) continue;
        if (!(copy = move_record(m, stack.at[f], linked_bytes(m->source, &stack, f), horizon, 0))) return NULL;
        stack.at[f] = copy->to;
        if (copy->needs < needs) needs = copy->needs;
    }
    uint8_t *bytes = copy_bytes(m, from, STACK_HEADER + LINK_BYTES * stack.links, &to);
    for (size_t f = 0; bytes && f < stack.links; f++)
        store32(bytes + STACK_HEADER + LINK_BYTES * f, stack.at[f] ? (uint32_t)(to - stack.at[f]) : 0);
    return txb_mover_note(m, (Copied){from, to, needs < to ? needs : to});
}

uint64_t txb_mover_move(Mover *m, uint64_t ref) {
    const Copied *copy = move_stack(m, ref);
    return copy ? copy->to : 0;
}

void txb_mover_free(Mover *m) {
    free(m->copies.bytes);
    free(m->newest.entries);
}
