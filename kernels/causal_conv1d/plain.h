// The plain passes, each a function of one independent item, for both devices. They are all that the CPU and wide
// filters need. Beside the tuned kernels, they mark the sequences and do whatever touches a state.
// The including file defines conv_real, conv_load(p, data, offset) and conv_store(p, data, offset, value).
#pragma once
#include "kernels/causal_conv1d/params.h"

// An element of [B,L,C], or of a state.
typedef struct {
  int64_t row, token, channel;
} conv_at;

typedef struct {
  int64_t row, start, length;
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

TIDE_INLINE conv_place conv_place_by_labels(const conv_params *p, int64_t item) {
  const int64_t *labels = p->ids ? p->ids : p->positions;
  int64_t most = tide_min(item % p->length, p->width - 1);
  conv_place place = {labels && labels[item] < 0 ? -1 : 0, (int32_t)(item / p->length)};
  for (; place.behind >= 0 && place.behind < most; place.behind++) {
    int64_t at = item - place.behind;
    if (labels && (p->ids ? labels[at] != labels[at - 1] : labels[at] == 0 || labels[at - 1] < 0)) break;
  }
  return place;
}

// An item is both a sequence to check and a token to place.
TIDE_INLINE void conv_mark(const conv_params *p, int64_t item) {
  const tide_sequences *all = &p->sequences;
  if (item <= all->count) tide_sequence_at(all, (int)item);
  if (item >= p->batch * p->length) return;
  conv_place place = all->offsets || all->lengths ? conv_place_in_sequence(p, item) : conv_place_by_labels(p, item);
  p->places[item] = place;
  bool reads_state = p->state.data && place.behind < p->width - 1;
  p->seen[item] = reads_state ? 0 : (uint8_t)(place.behind + 1);
}

TIDE_INLINE conv_real conv_weight(const conv_params *p, int64_t channel, int64_t back) {
  return ((const conv_real *)p->weight)[(channel + 1) * p->width - 1 - back];
}

// The input `back` tokens before this one.
TIDE_INLINE conv_real conv_input(const conv_params *p, conv_at at, conv_place place, int64_t back) {
  if (back <= place.behind) return conv_get(p, &p->x, conv_moved(at, -back));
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
TIDE_INLINE bool conv_find(const conv_params *p, int64_t item, int ends, conv_at *at) {
  int64_t halo = p->width - 1;
  *at = conv_split(p, item, p->edges ? ends * halo : p->length);
  if (!p->edges) return true;
  conv_span span = conv_span_of(p, at->row);
  int64_t token = at->token < halo ? at->token : at->token + tide_max(0, span.length - 2 * halo);
  *at = conv_element(span.row, span.start + token, at->channel);
  return token < span.length;
}

TIDE_INLINE void conv_output(const conv_params *p, int64_t item) {
  conv_at at;
  if (!conv_find(p, item, 1, &at)) return;
  conv_place place = conv_place_of(p, at);
  conv_set(p, &p->out, at, place.behind < 0 ? 0 : conv_activate(p, conv_sum(p, at, place)));
}

TIDE_INLINE void conv_final_state(const conv_params *p, int64_t item) {
  conv_at at = conv_split(p, item, p->width - 1);
  conv_span span = conv_span_of(p, at.row);
  int64_t token = span.length - (p->width - 1) + at.token;
  conv_set(p, &p->carry, at,
           token < 0 ? conv_get(p, &p->state, conv_moved(at, span.length))
                     : conv_get(p, &p->x, conv_element(span.row, span.start + token, at.channel)));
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
  if (p->final_grad.data && place.behind >= 0) {
    conv_span span = conv_span_of(p, place.sequence);
    int64_t slot = p->width - 1 - (span.start + span.length - at.token);
    if (slot >= 0) sum += conv_get(p, &p->final_grad, conv_element(place.sequence, slot, at.channel));
  }
  conv_set(p, &p->out, at, sum);
}

TIDE_INLINE void conv_state_grad(const conv_params *p, int64_t item) {
  conv_at at = conv_split(p, item, p->width - 1);
  conv_span span = conv_span_of(p, at.row);
  conv_real sum = at.token >= span.length ? conv_get(p, &p->final_grad, conv_moved(at, -span.length)) : 0;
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
    conv_span span = conv_span_of(p, share.row);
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
