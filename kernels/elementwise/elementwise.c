#include "kernels/elementwise/elementwise.h"

static const char *const input_names[] = {"x", "y", "z"};

static bool is_whole(double number) { return number == floor(number) && fabs(number) < 0x1p63; }

// As in PyTorch: numbers yield to tensors, and tensors with no dimensions to the others, unless of a higher kind.
static tide_dtype promoted(const tide_operand *inputs, int count) {
  tide_dtype result = TIDE_BOOL;
  int result_priority = MAP_NUMBER_RANK;
  for (int i = 0; i < count; i++) {
    const tide_tensor *x = inputs[i].tensor;
    tide_dtype dtype = x ? x->dtype : is_whole(inputs[i].number) ? TIDE_I64 : TIDE_F32;
    int priority = x ? (int)tide_min(x->rank, 1) : MAP_NUMBER_RANK;
    int kind_above = (int)tide_traits[dtype].kind - (int)tide_traits[result].kind;
    if (kind_above > 0 || (kind_above == 0 && priority > result_priority))
      result = dtype, result_priority = priority;
    else if (kind_above == 0 && priority == result_priority)
      result = tide_promote(result, dtype);
  }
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

// Refuses what would wrap in `result`, which is not floating point, whatever values the tensors hold.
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

map_dtypes tide_map_dtypes(const map_function *function, const tide_operand *inputs, const tide_tensor *target) {
  tide_dtype common = common_dtype(function, inputs), result = function->rule == MAP_TEST ? TIDE_BOOL : common;
  if (target && function->rule == MAP_CONVERT) result = target->dtype;
  if (target && tide_traits[result].kind > tide_traits[target->dtype].kind)
    tide_fail("the result is %s, which a target of %s cannot hold", tide_dtype_names[result],
              tide_dtype_names[target->dtype]);
  if (!tide_is_floating(result)) check_wrapping(function, inputs, result, target ? tide_count(target) : 0);
  return (map_dtypes){result, common, tide_accumulator(common)};
}

void tide_map_broadcast(tide_integers *shape, const tide_tensor *x) {
  if (!tide_broadcast(shape, x->rank, x->shape))
    tide_fail("shapes %s and %s do not broadcast", tide_sizes_text(shape->count, shape->at).chars, TIDE_SHAPE_TEXT(x));
}

static tide_tensor new_output(const map_function *function, const tide_operand *inputs, tide_dtype dtype) {
  tide_integers shape = {0};
  const tide_tensor *last = NULL;
  for (int i = 0; i < function->inputs; i++) {
    const tide_tensor *x = inputs[i].tensor;
    if (x) tide_map_broadcast(&shape, last = x);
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
  tide_tensor copy = tide_map(&map_copy, (tide_operand[MAP_INPUTS]){{x, 0}}, NULL);
  tide_try_expand(&copy, out->rank, out->shape, &view);
  return view;
}

static void map_gpu(const map_plan *plan, const map_function *function, tide_dtype compute) {
  static const char body[] = "OUTPUT(0, (Math<COMPUTE, is_half<Stored<INPUTS>>>().FORMULA(FUNCTION_NAME)("
                             "INPUT(0, COMPUTE), INPUT(1, COMPUTE), INPUT(2, COMPUTE), index)))";
  tide_map_gpu(plan, "elementwise", body,
               (tide_define[]){TIDE_TEXT("FUNCTION_NAME", function->name), TIDE_TYPE("COMPUTE", compute), {0}});
}

tide_tensor tide_map(const map_function *function, const tide_operand *inputs, const tide_tensor *target) {
  map_dtypes dtypes = tide_map_dtypes(function, inputs, target);
  tide_tensor operands[MAP_INPUTS + 1] = {0}, *out = &operands[function->inputs];
  *out = target ? *target : new_output(function, inputs, dtypes.result);

  // A test sees a number as the tensor would hold it, so that x:eq(0.1) finds the 0.1 in x.
  tide_dtype compute = dtypes.compute, rounded = function->rule == MAP_TEST ? dtypes.common : compute;
  tide_dtype passed = out->device == TIDE_CPU && compute == TIDE_F32 ? TIDE_F64 : compute;
  map_plan plan;
  plan.inputs = plan.numbers = function->inputs, plan.outputs = 1;
  for (int i = 0; i < function->inputs && i < MAP_INPUTS; i++) {
    if (inputs[i].tensor) operands[i] = input_view(inputs[i].tensor, input_names[i], out);
    plan.number[i] = map_number_as(passed, inputs[i].tensor ? 0 : tide_round_to(rounded, inputs[i].number));
  }
  if (tide_count(out) == 0) return *out;
  tide_map_plan(&plan, operands);
  if (out->device == TIDE_CUDA)
    map_gpu(&plan, function, compute);
  else
    tide_map_cpu(&plan, function, compute);
  return *out;
}
