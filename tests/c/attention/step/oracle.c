/* The lists of fulmen/step.h, with no code of the library's. */
#include "fixture.h"

static double slot_of(const fm_recent_slots_args *args, int64_t sequence, int64_t entry) {
  const int64_t max_pages = args->block_table.shape[1], size = args->page_size;
  if (entry >= max_pages * size)
    return -1;
  const int64_t page = (int64_t)get(&args->block_table, sequence * max_pages + entry / size);
  return page < 0 || (page + 1) * size > 1 << 30 ? -1 : (double)(page * size + entry % size);
}

fm_recent_slots_args worked_out_slots(fm_recent_slots_args inputs, int64_t n) {
  fm_recent_slots_args args = inputs;
  const int64_t tokens = args.positions.shape[0], sequences = args.block_table.shape[0];
  const int64_t ratio = max(args.ratio, 1);
  args.struct_size = sizeof args;
  args.indices = TENSOR(FM_I32, tokens, n);
  args.lengths = TENSOR(FM_I32, tokens);
  args.slots = TENSOR(FM_I32, tokens);
  fill(&args.indices, -1);
  fill(&args.slots, -1);
  for (int64_t t = 0; t < tokens; t++) {
    const int64_t b =
        is_present(&args.sequences) ? (int64_t)get(&args.sequences, t) : t * sequences / tokens;
    const int64_t position = (int64_t)get(&args.positions, t), seen = (position + 1) / ratio;
    if (b < 0 || b >= sequences || position < 0 || position >= 1 << 30)
      continue;
    set(&args.lengths, t, (double)seen);
    if ((position + 1) % ratio == 0)
      set(&args.slots, t, slot_of(&args, b, seen - 1));
    for (int64_t entry = max(seen - n, 0), j = 0; entry < seen; entry++, j++)
      set(&args.indices, t * n + j, slot_of(&args, b, entry));
  }
  return args;
}
