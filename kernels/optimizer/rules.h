// The update of one element, for the CPU and the GPU. The includer defines `real`.
#pragma once
#include "kernels/optimizer/params.h"

typedef struct {
  real lr, scale, beta1, rest1, beta2, rest2, eps, weight_decay, shrink, correction1, correction2;
  bool nesterov;
} factors;

TIDE_INLINE factors factors_for(const sweep_params *p, int rule, int64_t tensor) {
  const sweep_settings *s = &p->settings;
  bool corrected = rule == RULE_ADAMW;
  factors f = {(real)*p->lr,
               (real)(rule == RULE_DESCEND ? s->gain : p->verdict[VERDICT_SCALE]),
               (real)s->beta1,
               (real)(1 - s->beta1),
               (real)s->beta2,
               (real)(1 - s->beta2),
               (real)s->eps,
               (real)s->weight_decay,
               (real)(1 - *p->lr * s->weight_decay),
               (real)(corrected ? p->scratch[2 * tensor] : 1),
               (real)(corrected ? p->scratch[2 * tensor + 1] : 1),
               s->nesterov != 0};
  return f;
}

TIDE_INLINE real updated(int rule, const factors *f, real weight, real grad, real *first, real *second) {
  grad *= f->scale;
  if (rule == RULE_DESCEND) return weight * f->shrink - f->lr * grad;
  if (rule == RULE_SGD) grad += f->weight_decay * weight;
  if (rule != RULE_ADAMW) {
    *first = f->beta1 * *first + grad;
    real direction = f->nesterov ? grad + f->beta1 * *first : *first;
    return rule == RULE_SGD ? weight - f->lr * direction : direction;
  }
  *first = f->beta1 * *first + f->rest1 * grad;
  *second = f->beta2 * *second + f->rest2 * grad * grad;
  return weight * f->shrink - f->lr * f->correction1 * *first / (sqrt(*second) * f->correction2 + f->eps);
}
