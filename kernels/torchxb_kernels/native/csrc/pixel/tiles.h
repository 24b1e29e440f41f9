/* The bytes of a pixel record. docs/format.md describes them. */
#ifndef TXB_PIXEL_TILES_H
#define TXB_PIXEL_TILES_H

#include "format.h"

enum {
    IMAGE_HEADER = 6,    /* u8 channels, u8 interleaved, u16 height, u16 width */
    TILE_SIZE_BYTES = 2, /* the u16 before each tile */
    PALETTE_HEADER = 6,  /* u8 index bits, u8 marked blocks, u16 marked groups, u16 colours */
    RESIDUAL_HEADER = 2, /* u8 RESIDUAL, u8 marked blocks */
    RESIDUAL = 255,      /* in the place of a palette tile's index bits */
    TILE_ROWS = 128,
    TILE_COLUMNS = 32,
    TILE_BLOCKS = TILE_ROWS / 2,
    TILE_PIXELS = TILE_ROWS * TILE_COLUMNS,
    MAX_CHANNELS = 4,
    MAX_COLOURS = 256,
};

/* How a frame's bytes are read as pixels. A frame may hold several such images in a row. */
typedef struct {
    size_t channels, interleaved, height, width;
} Image;

static inline Image read_image(const uint8_t *header) {
    return (Image){header[0], header[1], load16(header + 2), load16(header + 4)};
}

/* Where one tile's pixels lie in a frame. */
typedef struct {
    Image image;
    size_t rows, columns;
    size_t start;                   /* the offset of the first pixel's first channel */
    size_t image_start, top, left; /* the image's offset, and the tile's place in it */
} TilePlace;

static inline void locate_tile(TilePlace *place) {
    const Image *image = &place->image;
    place->rows = smaller(TILE_ROWS, image->height - place->top);
    place->columns = smaller(TILE_COLUMNS, image->width - place->left);
    size_t pixel = place->top * image->width + place->left;
    place->start = place->image_start + pixel * (image->interleaved ? image->channels : 1);
}

/* A frame's tiles are: for (place = first_tile(image); place.start < length; next_tile(&place)). */
static inline TilePlace first_tile(Image image) {
    TilePlace place = {.image = image};
    locate_tile(&place);
    return place;
}

static inline void next_tile(TilePlace *place) {
    const Image *image = &place->image;
    if ((place->left += TILE_COLUMNS) >= image->width) place->left = 0, place->top += TILE_ROWS;
    if (place->top >= image->height) {
        place->top = 0;
        place->image_start += image->channels * image->height * image->width;
    }
    locate_tile(place);
}

static inline size_t tile_mask_bytes(size_t rows) { return (rows + 15) / 16; }

/* The block mask at `mask`, without the bytes that follow it. */
static inline uint64_t marked_blocks(const uint8_t *mask, size_t rows) {
    return load64(mask) & (~(uint64_t)0 >> (64 - 8 * tile_mask_bytes(rows)));
}

/* The parts of a palette tile. */
typedef struct {
    size_t bits, colour_count;
    const uint8_t *block_mask, *group_masks, *pixel_masks, *colours, *indices;
} PaletteTile;

static inline PaletteTile open_palette(const uint8_t *at, size_t rows, size_t channels) {
    PaletteTile tile = {.bits = at[0], .colour_count = load16(at + 4), .block_mask = at + PALETTE_HEADER};
    tile.group_masks = tile.block_mask + tile_mask_bytes(rows);
    tile.pixel_masks = tile.group_masks + at[1];
    tile.colours = tile.pixel_masks + load16(at + 2);
    tile.indices = tile.colours + channels * tile.colour_count;
    return tile;
}

#endif
