// The plain passes, each a function of one independent item, for both devices. They are all that the CPU and wide
// filters need. Beside the tuned kernels, they mark the sequences and do whatever touches a state.
// The including file defines conv_real, conv_load(p, data, offset), conv_store(p, data, offset, value), and
// conv_raise(bound, value), an atomic maximum.
#pragma once
#include "kernels/causal_conv1d/params.h"

// An element of [B,L,C], or of a state.
typedef struct {
  int64_t row, token, channel;
} conv_at;

typedef struct {
  int64_t row, start, length;
  bool fresh; // as in conv_place
} conv_span;

TIDE_INLINE conv_at conv_element(int64_t row, int64_t token, int64_t channel) {
  conv_at at = {row, token, channel};
  return at;
}

TIDE_INLINE conv_at conv_split(const conv_params *p, int64_t item, int64_t tokens) {
  return conv_element(item / p->channels / tokens, item / p->channels % tokens, item % p->channels);
}

TIDE_INLINE conv_at conv_moved(conv_at at, int64_t tokens) {
  return conv_element(at.row, at.token + tokens, at.channel);
}

TIDE_INLINE int64_t conv_offset(const tide_strided *x, conv_at at) {
  return at.row * x->stride[0] + at.token * x->stride[1] + at.channel * x->stride[2];
}

// An absent tensor is all zeros.
TIDE_INLINE conv_real conv_get(const conv_params *p, const tide_strided *x, conv_at at) {
  return x->data ? conv_load(p, x->data, conv_offset(x, at)) : 0;
}

TIDE_INLINE void conv_set(const conv_params *p, const tide_strided *x, conv_at at, conv_real value) {
  conv_store(p, x->data, conv_offset(x, at), value);
}

// The rows in use. A whole batch entry may have more than a tide_sequence can count.
TIDE_INLINE conv_span conv_span_of(const conv_params *p, int64_t index) {
  const tide_sequences *all = &p->sequences;
  tide_sequence s = tide_sequence_at(all, (int)index);
  conv_span span = {tide_batch_entry(all, index), s.start, all->offsets || all->lengths ? s.used : p->length};
  return span;
}

// The tokens that follow a state: all, or at least width-1.
TIDE_INLINE conv_span conv_head(const conv_params *p, int64_t index) {
  if (!p->bounds) return conv_span_of(p, index);
  conv_span span = {0, 0, 0, false};
  int64_t first = p->batch * p->length - p->bounds[2 * index];
  if (!p->bounds[2 * index] || p->places[first].fresh) return span;
  span.row = first / p->length, span.start = first % p->length;
  int64_t most = tide_min(p->width - 1, p->length - span.start);
  while (span.length < most && p->places[first + span.length].behind == span.length) span.length++;
  return span;
}

// Likewise, those that come before the final state. Only with positions can they be of another sequence.
TIDE_INLINE conv_span conv_tail(const conv_params *p, int64_t index) {
  if (!p->bounds || !p->bounds[2 * index + 1]) return conv_head(p, index);
  int64_t last = p->bounds[2 * index + 1] - 1;
  conv_place place = p->places[last];
  conv_span span = {last / p->length, last % p->length - place.behind, place.behind + 1, place.fresh != 0};
  return span;
}

TIDE_INLINE conv_place conv_place_of(const conv_params *p, conv_at at) {
  if (p->places) return p->places[at.row * p->length + at.token];
  conv_place place = {(int32_t)tide_min(at.token, p->width - 1), (int32_t)at.row};
  return place;
}

TIDE_INLINE conv_place conv_place_in_sequence(const conv_params *p, int64_t item) {
  tide_token token = tide_token_at(&p->sequences, (int)(item / p->length), (int)(item % p->length));
  conv_place place = {(int32_t)tide_min(token.position, p->width - 1), token.sequence};
  return place;
}

TIDE_INLINE bool conv_is_padding(const conv_params *p, int64_t item) {
  return p->ids ? p->ids[item] < 0 : p->positions && p->positions[item] < 0;
}

// Whether a token is not in the sequence of the one before it.
TIDE_INLINE bool conv_breaks(const conv_params *p, int64_t item) {
  if (item % p->length == 0) return true;
  if (p->ids) return p->ids[item] != p->ids[item - 1];
  return p->positions && (p->positions[item] <= 0 || p->positions[item - 1] < 0);
}

TIDE_INLINE int32_t conv_state_row(const conv_params *p, int64_t item) {
  return (int32_t)(!p->ids ? item / p->length : p->ids[item] < p->sequences.count ? p->ids[item] : -1);
}

// Finds the first and the last token that belong to each state. Its bounds count from there to the end of the batch,
// and from the start of the batch to there. They stay 0 if it has no token.
TIDE_INLINE void conv_bound(const conv_params *p, int64_t item) {
  if (conv_is_padding(p, item)) return;
  int64_t row = conv_state_row(p, item);
  if (row < 0) {
    tide_report(p->bad_ids, p->ids[item], p->sequences.count);
    return;
  }
  if (conv_breaks(p, item)) conv_raise(&p->bounds[2 * row], p->batch * p->length - item);
  if (conv_breaks(p, item + 1)) conv_raise(&p->bounds[2 * row + 1], item + 1);
}

TIDE_INLINE conv_place conv_place_by_labels(const conv_params *p, int64_t item) {
  conv_place place = {-1, -1};
  if (conv_is_padding(p, item)) return place;
  place.behind = 0, place.sequence = conv_state_row(p, item);
  while (place.behind < p->width - 1 && !conv_breaks(p, item - place.behind)) place.behind++;
  if (!p->bounds) return place;
  int64_t start = item - place.behind;
  bool first = place.sequence >= 0 && p->bounds[2 * (int64_t)place.sequence] == p->batch * p->length - start;
  if (p->ids && place.sequence >= 0 && !first && conv_breaks(p, item)) tide_report(p->split_ids, place.sequence, 0);
  place.fresh = !first || (p->positions && p->positions[start] == 0);
  return place;
}

// An item is both a sequence to check and a token to place.
TIDE_INLINE void conv_mark(const conv_params *p, int64_t item) {
  const tide_sequences *all = &p->sequences;
  if (item <= all->count) tide_sequence_at(all, (int)item);
  if (item >= p->batch * p->length) return;
  conv_place place = all->offsets || all->lengths ? conv_place_in_sequence(p, item) : conv_place_by_labels(p, item);
  p->places[item] = place;
  bool reads_state = p->state.data && !place.fresh && place.behind < p->width - 1;
  p->seen[item] = reads_state ? 0 : (uint8_t)(place.behind + 1);
}

TIDE_INLINE conv_real conv_weight(const conv_params *p, int64_t channel, int64_t back) {
  return ((const conv_real *)p->weight)[(channel + 1) * p->width - 1 - back];
}

// The input `back` tokens before this one.
TIDE_INLINE conv_real conv_input(const conv_params *p, conv_at at, conv_place place, int64_t back) {
  if (back <= place.behind) return conv_get(p, &p->x, conv_moved(at, -back));
  if (place.fresh) return 0;
  return conv_get(p, &p->state, conv_element(place.sequence, p->width - 1 + place.behind - back, at.channel));
}

TIDE_INLINE conv_real conv_sum(const conv_params *p, conv_at at, conv_place place) {
  conv_real sum = p->bias ? ((const conv_real *)p->bias)[at.channel] : 0;
  for (int64_t back = p->width - 1; back >= 0; back--)
    sum += conv_weight(p, at.channel, back) * conv_input(p, at, place, back);
  return sum;
}

TIDE_INLINE conv_real conv_activate(const conv_params *p, conv_real sum) {
  return p->silu ? sum / (1 + exp(-sum)) : sum;
}

TIDE_INLINE conv_real conv_compute_slope(const conv_params *p, conv_at at) {
  conv_place place = conv_place_of(p, at);
  if (place.behind < 0) return 0;
  if (!p->silu) return conv_get(p, &p->grad, at);
  conv_real sum = conv_sum(p, at, place), gate = 1 / (1 + exp(-sum));
  return conv_get(p, &p->grad, at) * gate * (1 + sum * (1 - gate));
}

TIDE_INLINE void conv_keep_slope(const conv_params *p, int64_t item) {
  ((conv_real *)p->slopes)[item] = conv_compute_slope(p, conv_split(p, item, p->length));
}

TIDE_INLINE conv_real conv_slope(const conv_params *p, conv_at at) {
  if (!p->slopes) return conv_compute_slope(p, at);
  return ((const conv_real *)p->slopes)[(at.row * p->length + at.token) * p->channels + at.channel];
}

// Finds an item's element, if it has one. The edges are a sequence's first width-1 tokens, and with 2 `ends` its last.
// A token that is among both is given the same value twice.
TIDE_INLINE bool conv_find(const conv_params *p, int64_t item, int ends, conv_at *at) {
  int64_t halo = p->width - 1;
  *at = conv_split(p, item, p->edges ? ends * halo : p->length);
  if (!p->edges) return true;
  conv_span span = at->token < halo ? conv_head(p, at->row) : conv_tail(p, at->row);
  int64_t token = at->token < halo ? at->token : at->token + span.length - 2 * halo;
  *at = conv_element(span.row, span.start + token, at->channel);
  return token >= 0 && token < span.length;
}

TIDE_INLINE void conv_output(const conv_params *p, int64_t item) {
  conv_at at;
  if (!conv_find(p, item, 1, &at)) return;
  conv_place place = conv_place_of(p, at);
  conv_set(p, &p->out, at, place.behind < 0 ? 0 : conv_activate(p, conv_sum(p, at, place)));
}

TIDE_INLINE void conv_final_state(const conv_params *p, int64_t item) {
  conv_at at = conv_split(p, item, p->width - 1);
  conv_span span = conv_tail(p, at.row);
  int64_t token = span.length - (p->width - 1) + at.token;
  conv_set(p, &p->carry, at,
           token >= 0   ? conv_get(p, &p->x, conv_element(span.row, span.start + token, at.channel))
           : span.fresh ? 0
                        : conv_get(p, &p->state, conv_moved(at, span.length)));
}

TIDE_INLINE void conv_input_grad(const conv_params *p, int64_t item) {
  conv_at at;
  if (!conv_find(p, item, 2, &at)) return;
  conv_real sum = 0;
  for (int64_t ahead = 0; ahead < tide_min(p->width, p->length - at.token); ahead++) {
    conv_at reader = conv_moved(at, ahead);
    if (conv_place_of(p, reader).behind >= ahead) sum += conv_weight(p, at.channel, ahead) * conv_slope(p, reader);
  }
  conv_place place = conv_place_of(p, at);
  if (p->final_grad.data && place.behind >= 0 && place.sequence >= 0) {
    conv_span span = conv_tail(p, place.sequence);
    int64_t slot = p->width - 1 - (span.start + span.length - at.token);
    if (slot >= 0 && at.row == span.row && at.token >= span.start)
      sum += conv_get(p, &p->final_grad, conv_element(place.sequence, slot, at.channel));
  }
  conv_set(p, &p->out, at, sum);
}

TIDE_INLINE void conv_state_grad(const conv_params *p, int64_t item) {
  conv_at at = conv_split(p, item, p->width - 1);
  conv_span span = conv_head(p, at.row), tail = conv_tail(p, at.row);
  conv_real sum =
      !tail.fresh && at.token >= tail.length ? conv_get(p, &p->final_grad, conv_moved(at, -tail.length)) : 0;
  for (int64_t token = 0; token < tide_min(at.token + 1, span.length); token++)
    sum += conv_weight(p, at.channel, p->width - 1 - at.token + token) *
           conv_slope(p, conv_element(span.row, span.start + token, at.channel));
  conv_set(p, &p->carry, at, sum);
}

// Items are [parts,width+1,C], with the bias after the taps. At the edges, a part is the start of a sequence.
TIDE_INLINE void conv_weight_grad(const conv_params *p, int64_t item) {
  conv_at share = conv_split(p, item, p->width + 1);
  int64_t first = share.row * CONV_PART_TOKENS, count = tide_min(CONV_PART_TOKENS, p->batch * p->length - first);
  if (p->edges) {
    conv_span span = conv_head(p, share.row);
    first = span.row * p->length + span.start, count = tide_min(span.length, p->width - 1);
  }
  int64_t back = p->width - 1 - share.token, column = share.row * p->channels + share.channel;
  conv_real sum = 0;
  for (int64_t token = first; token < first + count; token++) {
    conv_at at = conv_element(token / p->length, token % p->length, share.channel);
    conv_place place = conv_place_of(p, at);
    if (place.behind >= 0) sum += conv_slope(p, at) * (back < 0 ? 1 : conv_input(p, at, place, back));
  }
  if (back < 0)
    ((conv_real *)p->bias_parts)[column] = sum;
  else
    ((conv_real *)p->weight_parts)[column * p->width + share.token] = sum;
}

// One token of one channel, which then joins the state.
TIDE_INLINE void conv_update(const conv_params *p, int64_t item) {
  conv_at at = conv_split(p, item, 1);
  bool used = tide_sequence_at(&p->sequences, (int)at.row).used;
  conv_set(p, &p->out, at, used ? conv_activate(p, conv_sum(p, at, conv_place_of(p, at))) : 0);
  for (int64_t slot = 0; used && slot < p->width - 1; slot++)
    conv_set(p, &p->state, conv_moved(at, slot),
             slot < p->width - 2 ? conv_get(p, &p->state, conv_moved(at, slot + 1)) : conv_get(p, &p->x, at));
}
