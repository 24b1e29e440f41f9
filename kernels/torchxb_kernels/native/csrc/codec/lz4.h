/* LZ4's block format. */
#ifndef TXB_LZ4_H
#define TXB_LZ4_H

#include "codec/kinds.h"

/* The `check` of kinds.h. */
int txb_lz4_check(Workspace *workspace, const Record *record, size_t length);

#endif
