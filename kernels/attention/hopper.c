// Chooses tiles for the wgmma kernel of forward.
#include "kernels/attention/hopper_launch.h"

void attention_hopper_forward(const attention_job *job) {
  const attention_params *p = &job->params;
  int64_t size = round_up(p->head_size, PANEL), value_size = round_up(p->value_size, PANEL),
          pair_bytes = (size + value_size) * ELEMENT_BYTES;
  tide_kernel kernel = attention_kernel(job, "kernels/attention/hopper_forward.cu", "attention_forward");
  // Narrow heads are bound by the softmax, which a third warpgroup helps to hide, if its taller tiles waste little.
  bool narrow = size == PANEL && value_size == PANEL, long_enough = p->queries.rows >= 1024;
  int64_t groups =
      narrow && long_enough && kernel.tuned && !p->dropout.key && !p->queries.offsets && !job->code.gathers ? 3 : 2;

  int64_t rows = groups * GROUP_ROWS, keys = size + value_size > 320 || value_size > 128 ? 80 : 128;
  int64_t stages = narrow ? 4 : 2, q_bytes = rows * size * ELEMENT_BYTES;
  int64_t bytes = stages * keys * pair_bytes + BOOKKEEPING_BYTES,
          q_stages = bytes + 2 * q_bytes <= HOPPER_SHARED_BYTES ? 2 : 1;

  hopper_params h = {.attention = *p};
  // Causal tiles of 192 line up with the end, so that the spare rows fall where keys are few. Those that the first two
  // tiles share are computed twice, to the same bits.
  if (groups == 3 && (p->right == 0 || job->code.visible) && p->left == ATTENTION_UNBOUNDED)
    h.overhang = (int)((rows - p->queries.rows % rows) % rows / GROUP_ROWS * GROUP_ROWS);
  describe(&h.q, &job->q, rows), describe(&h.k, &job->k, keys), describe(&h.v, &job->v, keys),
      describe(&h.out, &job->out, STRIP);

  TIDE_DEFINE(&kernel, TIDE_INT("D", size), TIDE_INT("DV", value_size), TIDE_INT("GROUPS", groups),
              TIDE_INT("KEYS", keys), TIDE_INT("STAGES", stages), TIDE_INT("Q_STAGES", q_stages));
  kernel.threads = (int)(groups + 1) * WARPGROUP;
  tide_give_shared(&kernel, bytes + q_stages * q_bytes);
  launch_resident(job, &kernel, &h, false, rows, keys,
                  tide_ceil_div(p->keys.rows * pair_bytes * p->kv_heads, p->heads));
}
