#include "pixel/pixel.h"

size_t txb_pixel_encode(const Isa *isa, uint8_t *out, size_t limit, const uint8_t *frame, const uint8_t *base,
                        size_t length, Image image) {
    size_t size = IMAGE_HEADER;
    for (TilePlace place = first_tile(image); place.start < length; next_tile(&place)) {
        size += TILE_SIZE_BYTES;
        if (size > limit) return 0;
        size_t tile_size = isa->pixel->encode_tile(out + size, limit - size, frame, base, &place);
        if (tile_size > limit - size) return 0;
        store16(out + size - TILE_SIZE_BYTES, (uint16_t)tile_size);
        size += tile_size;
    }
    out[0] = (uint8_t)image.channels;
    out[1] = (uint8_t)image.interleaved;
    store16(out + 2, (uint16_t)image.height);
    store16(out + 4, (uint16_t)image.width);
    return size;
}

int txb_pixel_decode(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record,
                     size_t length) {
    /* A key's tile that is all predicted decodes as a residual tile with no marked block. */
    static const uint8_t black[RESIDUAL_HEADER + SLACK] = {RESIDUAL};
    const uint8_t *at = record->payload + IMAGE_HEADER;
    if (base) memcpy(frame, base, length);
    for (TilePlace place = first_tile(read_image(record->payload)); place.start < length; next_tile(&place)) {
        size_t size = load16(at);
        at += TILE_SIZE_BYTES;
        if (size || !base)
            workspace->isa->pixel->decode_tile(frame, size ? at : black, size, &place, !base, &workspace->ahead);
        at += size;
    }
    return 0;
}
