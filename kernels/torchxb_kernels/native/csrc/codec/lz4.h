/* Decodes LZ4's block format. python-lz4 has no C interface, and would need the GIL for each record. */
#ifndef TXB_LZ4_H
#define TXB_LZ4_H

#include "codec/kinds.h"

/* The functions of kinds.h. Decoding stays within its bounds even on a record that was not checked. */
int txb_lz4_decode(Workspace *workspace, uint8_t *frame, const uint8_t *base, const Record *record, size_t length);
int txb_lz4_check(Workspace *workspace, const Record *record, size_t length);

#endif
