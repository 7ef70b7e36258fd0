/* Counting a's bytes up from its first and b's down from its last, they meet if some steps of both,
 * and a place within a run of each, add up to the distance between those two. The search takes the
 * largest step first, so nested strides leave it two or three choices for each. */
#include "core/overlap.h"

enum { MOST_TRIES = 1 << 16 };

typedef struct step {
  int64_t bytes, most;
  int64_t reach, divisor; /* the largest sum of this and the smaller ones, and their gcd */
} step;

typedef struct search {
  step steps[2 * FM_MAX_DIMS]; /* by rising size */
  int count;
  int64_t slack; /* any distance up to this is covered without steps */
  int64_t tries;
} search;

static void add_span(search *s, const fm_span *span) {
  s->slack += (span->step_count ? span->run_bytes : (int64_t)(span->end - span->begin)) - 1;
  for (int i = 0; i < span->step_count; i++) {
    int at = s->count++;
    for (; at > 0 && s->steps[at - 1].bytes > span->steps[i].bytes; at--)
      s->steps[at] = s->steps[at - 1];
    s->steps[at] = (step){.bytes = span->steps[i].bytes, .most = span->steps[i].most};
  }
}

static int64_t gcd(int64_t a, int64_t b) {
  while (b) {
    const int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

/* Steps that leave no gap become slack, and equal ones become one. */
static void simplify(search *s) {
  int kept = 0;
  for (int i = 0; i < s->count; i++)
    if (kept == 0 && s->steps[i].bytes <= s->slack + 1)
      s->slack += s->steps[i].bytes * s->steps[i].most;
    else if (kept > 0 && s->steps[kept - 1].bytes == s->steps[i].bytes)
      s->steps[kept - 1].most += s->steps[i].most;
    else
      s->steps[kept++] = s->steps[i];
  s->count = kept;
  for (step *at = s->steps; at < s->steps + kept; at++) {
    at->reach = at->bytes * at->most + (at > s->steps ? at[-1].reach : 0);
    at->divisor = gcd(at->bytes, at > s->steps ? at[-1].divisor : 0);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than there are steps
static bool covers(search *s, int count, int64_t distance) {
  if (count == 0)
    return distance <= s->slack;
  const step *largest = &s->steps[count - 1];
  if (distance % largest->divisor > s->slack)
    return false;
  const int64_t rest = s->slack + (count > 1 ? largest[-1].reach : 0);
  const int64_t least = fm_ceil_div(fm_max(distance - rest, 0), largest->bytes);
  for (int64_t times = fm_min(distance / largest->bytes, largest->most); times >= least; times--)
    if (++s->tries > MOST_TRIES || covers(s, count - 1, distance - times * largest->bytes))
      return true;
  return false;
}

bool fm_spans_meet(const fm_span *a, const fm_span *b) {
  if (a->end <= b->begin || b->end <= a->begin)
    return false;
  search s = {0};
  add_span(&s, a);
  add_span(&s, b);
  simplify(&s);
  return covers(&s, s.count, (int64_t)(b->end - 1 - a->begin));
}
