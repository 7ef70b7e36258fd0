/* The kernel's argument, from which a CTA finds its row and numbers its result. It is far smaller
 * than the problem, since each line of it that a CTA touches may be a cache miss. */
#ifndef FM_TOPK_SM90_ROWS_CUH
#define FM_TOPK_SM90_ROWS_CUH

#include "gpu/index_readers.cuh"
#include "topk/sieve.cuh"

namespace fm_topk_sm90_steps {

struct row_range {
  int start, length;
  int sequence; /* if that is masked, the length is 0 */
};

struct rows_argument {
  /* The usual ranges are dense int32. */
  const int32_t *starts, *ends, *sequences;
  bool has_usual_ranges;
  bool slots, relative, is_scratch;
  int32_t width, longest_range, first_query, k;
  const float *x;
  const int32_t *offsets;
  int32_t *indices;
  int64_t x_pitch, index_pitch; /* in elements */
  int32_t shortest, longest;
  float sign;
  int32_t blind_lines = 0; /* that a CTA prefetches before it knows the range */
  bool waits_for_lengths;
  uint8_t cluster_bits = 0,
          part_bits = 0;   /* a row uses a CTA of its cluster for every 2^part_bits */
  int32_t slots_per_entry; /* what the table's entries count in */
  fm_table_reader table;
  float *values;
  int64_t value_pitch;
  enum { STARTS, ENDS, LENGTHS, SEQUENCES, VECTORS };
  fm_index_reader vectors[VECTORS];

  explicit rows_argument(const fm_sieve_job &job) {
    const fm_topk_problem &p = job.p;
    vectors[STARTS] = fm_index_reader::of(p.starts, 0, p.width);
    vectors[ENDS] = fm_index_reader::of(p.ends, 0, p.width);
    vectors[LENGTHS] = fm_index_reader::of(p.lengths, 0, p.longest);
    vectors[SEQUENCES] = fm_index_reader::of(p.table.sequences, p.first_query, INT32_MAX);
    starts = (const int32_t *)p.starts.data;
    ends = (const int32_t *)(p.ends.data ? p.ends : p.lengths).data;
    sequences = (const int32_t *)vectors[SEQUENCES].data;
    has_usual_ranges = !p.lengths.data || !(p.starts.data || p.ends.data);
    for (const fm_index_reader &vector : vectors)
      has_usual_ranges &=
          !vector.is_wide && (vector.pitch == sizeof(int32_t) || !vector.data || p.rows == 1);
    width = p.width;
    longest_range = p.longest;
    table = fm_table_reader::of(p.table);
    slots_per_entry = job.table_has_slots ? 1 : p.table.page_size;
    x = (const float *)p.x.data;
    offsets = job.offsets;
    indices = (int32_t *)p.indices.data;
    values = (float *)p.values.data;
    x_pitch = p.x.stride[0];
    index_pitch = p.indices.stride[0];
    value_pitch = p.values.stride[0];
    k = p.k;
    first_query = p.first_query;
    shortest = job.shortest;
    longest = job.longest;
    sign = p.smallest ? -1.0f : 1.0f;
    slots = p.slots;
    relative = p.relative;
    is_scratch = job.is_scratch;
    waits_for_lengths = !job.is_scratch || job.are_lengths_new;
  }

  /* As topk.h defines it. Warp-collective. */
  __device__ __forceinline__ row_range range_of(uint32_t row) const {
    int start = 0;
    int end = width;
    int longest = longest_range;
    int sequence = table.sequence_queries.quotient(first_query + (int)row);
    if (__builtin_expect(has_usual_ranges, true)) {
      start = starts ? __ldca(starts + row) : start;
      end = ends ? __ldca(ends + row) : end;
      sequence = sequences ? __ldca(sequences + row) : sequence;
    } else { /* a lane for each vector */
      const fm_index_reader &own = vectors[fm_lane() % VECTORS];
      const int absent = fm_lane() == STARTS ? 0 : fm_lane() == SEQUENCES ? sequence : own.limit;
      const int value = own.settle(own.request((int)row, absent));
      start = fm_shuffle(value, STARTS);
      end = fm_shuffle(value, ENDS);
      longest = fm_shuffle(value, LENGTHS);
      sequence = fm_shuffle(value, SEQUENCES);
    }
    start = max(min(start, width), 0);
    const int length = max(min(max(min(end, width), 0) - start, longest), 0);
    return {start, table.is_given && !table.has_sequence(sequence) ? 0 : length, sequence};
  }
};

} // namespace fm_topk_sm90_steps

#endif
