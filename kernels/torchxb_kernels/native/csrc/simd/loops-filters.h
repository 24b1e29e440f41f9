/* The FilterLoops of isa.h. The including file defines TARGET, so that the compiler vectorises them for
 * its instruction set. With HAS_VECTOR_LOOK_UP it also has a `look_up_run` of its own. */
#include "simd/loops-planes.h"
#include "simd/loops-table.h"

static const FilterLoops filter_loops[FILTER_COUNT] = {
    [FILTER_TABLE] = {find_slots, look_up, TABLE_CAN_STREAM},
    [FILTER_PLANES] = {split_planes, join_planes, 0},
};
