#include "kernels/elementwise/elementwise.h"

static const char *const input_names[] = {"x", "y", "z"};

// Booleans, then integers, then floating point.
static int category(int dtype) { return dtype < 0 ? -1 : dtype == TIDE_BOOL ? 0 : tide_is_floating(dtype) ? 2 : 1; }

static bool is_whole(double number) { return number == floor(number) && fabs(number) < 0x1p63; }

// As in PyTorch: numbers yield to tensors, and tensors with no dimensions to the others, unless of a higher category.
static tide_dtype promoted(const tide_operand *inputs, int count) {
  int by_standing[3] = {-1, -1, -1};
  for (int i = 0; i < count; i++) {
    const tide_tensor *x = inputs[i].tensor;
    tide_dtype dtype = x ? x->dtype : is_whole(inputs[i].number) ? TIDE_I64 : TIDE_F32;
    int *so_far = &by_standing[!x ? 2 : x->rank == 0];
    *so_far = (int)(*so_far < 0 ? dtype : tide_promote(*so_far, dtype));
  }
  int result = -1;
  for (int standing = 0; standing < 3; standing++)
    if (category(by_standing[standing]) > category(result)) result = by_standing[standing];
  return result;
}

static tide_dtype common_dtype(const map_function *function, const tide_operand *inputs) {
  if (function->rule == MAP_SELECT) {
    if (!inputs[0].tensor) tide_fail("the condition must be a bool tensor, got a number");
    tide_check_dtype(inputs[0].tensor, "the condition", TIDE_BOOL);
    // Lua cannot tell 1 from 1.0, and f32 is the default.
    return inputs[1].tensor || inputs[2].tensor ? promoted(inputs + 1, 2) : TIDE_F32;
  }
  tide_dtype dtype = promoted(inputs, function->inputs);
  if (function->rule == MAP_CONVERT && !inputs[0].tensor && dtype == TIDE_F32) return TIDE_F64;
  return function->rule == MAP_REAL && !tide_is_floating(dtype) ? TIDE_F32 : dtype;
}

// Conversion drops a fraction, and gives 0 for NaN and true for all but 0. Only the range is at stake here.
static void check_fits(tide_dtype dtype, double number) {
  if (dtype != TIDE_BOOL && !isnan(number) && !tide_holds(dtype, trunc(number)))
    tide_fail("%.16g is out of range for %s; use a wider dtype", number, tide_dtype_names[dtype]);
}

// Refuses what would wrap in `result`, a dtype that is not floating point, before any tensor's values have a part in
// it.
static void check_wrapping(const map_function *function, const tide_operand *inputs, tide_dtype result, int64_t count) {
  if (result == TIDE_BOOL && (function == &map_neg || function == &map_sub))
    tide_fail("bool tensors have no minus; use logical_not to invert one, or logical_xor for where two differ");
  if (function != &map_ramp) {
    for (int i = 0; i < function->inputs; i++)
      if (!inputs[i].tensor) check_fits(result, inputs[i].number);
  } else if (count > 0) {
    check_fits(result, inputs[0].number);
    check_fits(result, inputs[0].number + inputs[1].number * (double)(count - 1));
  }
}

static tide_tensor new_output(const map_function *function, const tide_operand *inputs, tide_dtype dtype) {
  tide_integers shape = {0};
  const tide_tensor *last = NULL;
  for (int i = 0; i < function->inputs; i++) {
    const tide_tensor *x = inputs[i].tensor;
    if (x && !tide_broadcast(&shape, x->rank, x->shape))
      tide_fail("shapes %s and %s do not broadcast", tide_sizes_text(shape.count, shape.at).chars, TIDE_SHAPE_TEXT(x));
    if (x) last = x;
  }
  if (!last) tide_fail("x must be a tensor, got a number");
  return tide_empty(last->device, dtype, shape.count, shape.at);
}

// An input that overlaps the target is safe only if each element is read where it is written.
static tide_tensor input_view(const tide_tensor *x, const char *name, const tide_tensor *out) {
  tide_tensor view;
  if (!tide_try_expand(x, out->rank, out->shape, &view))
    tide_fail("%s has shape %s, which does not broadcast to the target's %s", name, TIDE_SHAPE_TEXT(x),
              TIDE_SHAPE_TEXT(out));
  if (!tide_may_overlap(x, out)) return view;
  bool same_places = view.data == out->data;
  for (int axis = 0; axis < out->rank; axis++)
    same_places &= out->shape[axis] == 1 || view.stride[axis] == out->stride[axis];
  if (same_places) return view;
  tide_tensor copy = tide_clone(x, x->dtype);
  tide_try_expand(&copy, out->rank, out->shape, &view);
  return view;
}

// Walks in the output's memory order, merging the axes that every operand steps through evenly.
static void plan_axes(map_plan *plan, const tide_tensor operands[MAP_OPERANDS]) {
  const tide_tensor *out = &operands[MAP_OUTPUT];
  int order[TIDE_MAX_RANK], count = 0;
  for (int axis = out->rank - 1; axis >= 0; axis--) {
    if (out->shape[axis] == 1) continue;
    int place = count++;
    for (; place > 0 && out->stride[order[place - 1]] > out->stride[axis]; place--) order[place] = order[place - 1];
    order[place] = axis;
  }
  map_params *p = &plan->params;
  p->axis[0].size = 1;
  int last = 0;
  for (int i = 0; i < count; i++) {
    bool merges = i > 0;
    for (int k = 0; k < MAP_OPERANDS; k++)
      merges &= operands[k].stride[order[i]] == p->axis[last].stride[k] * p->axis[last].size;
    if (!merges) {
      last += i > 0;
      p->axis[last].size = 1;
      for (int k = 0; k < MAP_OPERANDS; k++) p->axis[last].stride[k] = operands[k].stride[order[i]];
    }
    p->axis[last].size *= out->shape[order[i]];
  }
  plan->axes = last + 1;
}

// How many elements a thread moves at once. Each operand must then be dense along the innermost axis, or constant.
static int64_t vector_width(const map_plan *plan) {
  const map_params *p = &plan->params;
  int64_t width = 8;
  for (int k = 0; k < MAP_OPERANDS; k++)
    if (p->data[k]) width = tide_min(width, TIDE_VECTOR_BYTES / tide_dtype_size(plan->dtype[k]));
  if (plan->axes > 1 && p->axis[0].size % width) return 1;
  for (int k = 0; k < MAP_OPERANDS; k++) {
    if (p->axis[0].stride[k] == 0 && k != MAP_OUTPUT) continue;
    if (p->axis[0].stride[k] != 1 || (uintptr_t)p->data[k] % (uintptr_t)(width * tide_dtype_size(plan->dtype[k])))
      return 1;
    for (int axis = 1; axis < plan->axes; axis++)
      if (p->axis[axis].stride[k] % width) return 1;
  }
  return width;
}

static void map_gpu(map_plan *plan) {
  map_params *p = &plan->params;
  int64_t width = vector_width(plan), turns = width > 1 ? 2 : 4, constant = 0;
  const char *types[MAP_INPUTS];
  for (int k = 0; k < MAP_INPUTS; k++) {
    types[k] = p->data[k] ? tide_dtype_names[plan->dtype[k]] : "Number";
    if (p->data[k] && width > 1 && p->axis[0].stride[k] == 0) constant |= 1 << k;
    if (plan->compute == TIDE_F32) p->number[k].as_f32 = (float)p->number[k].as_f64;
  }
  const map_function *function = plan->function;
  tide_kernel kernel = {
      "kernels/elementwise/elementwise.cu",
      "elementwise",
      {TIDE_TEXT("FUNCTION_NAME", function->name),
       TIDE_INT("INPUTS", function->inputs), TIDE_TEXT("X", types[0]), TIDE_TEXT("Y", types[1]),
       TIDE_TEXT("Z", types[2]), TIDE_TYPE("OUT", plan->dtype[MAP_OUTPUT]), TIDE_TYPE("COMPUTE", plan->compute),
       TIDE_INT("AXES", plan->axes), TIDE_INT("WIDTH", width), TIDE_INT("TURNS", turns), TIDE_INT("CONSTANT", constant),
       TIDE_TEXT("INDEX", p->count < INT32_MAX ? "uint32_t" : "uint64_t")},
      .blocks = tide_ceil_div(p->count, width * turns * MAP_THREADS),
      .threads = MAP_THREADS};
  tide_launch(&kernel, p);
}

tide_tensor tide_map(const map_function *function, const tide_operand *inputs, const tide_tensor *target) {
  tide_dtype common = common_dtype(function, inputs), result = function->rule == MAP_TEST ? TIDE_BOOL : common;
  if (target && function->rule != MAP_CONVERT && category(result) > category(target->dtype))
    tide_fail("the result is %s, which a target of %s cannot hold", tide_dtype_names[result],
              tide_dtype_names[target->dtype]);
  tide_tensor operands[MAP_OPERANDS] = {0}, *out = &operands[MAP_OUTPUT];
  *out = target ? *target : new_output(function, inputs, result);

  map_plan plan = {function, tide_accumulator(common), .params.count = tide_count(out)};
  tide_dtype held = function->rule == MAP_CONVERT ? out->dtype : result;
  if (!tide_is_floating(held)) check_wrapping(function, inputs, held, plan.params.count);
  for (int i = 0; i < function->inputs; i++) {
    // A test sees a number as the tensor would hold it, so that x:eq(0.1) finds the 0.1 in x.
    double number = tide_round_to(function->rule == MAP_TEST ? common : plan.compute, inputs[i].number);
    if (inputs[i].tensor)
      operands[i] = input_view(inputs[i].tensor, input_names[i], out);
    else if (plan.compute == TIDE_I64)
      plan.params.number[i].as_i64 = (int64_t)number;
    else
      plan.params.number[i].as_f64 = number;
  }
  if (plan.params.count == 0) return *out;
  for (int k = 0; k < MAP_OPERANDS; k++) plan.params.data[k] = operands[k].data, plan.dtype[k] = operands[k].dtype;
  plan_axes(&plan, operands);
  if (out->device == TIDE_CUDA)
    map_gpu(&plan);
  else
    tide_map_cpu(&plan);
  return *out;
}

void tide_copy(const tide_tensor *to, const tide_tensor *from) {
  tide_map(&map_copy, (tide_operand[MAP_INPUTS]){{from, 0}}, to);
}

void tide_fill(const tide_tensor *x, double value) {
  tide_map(&map_copy, (tide_operand[MAP_INPUTS]){{NULL, value}}, x);
}
